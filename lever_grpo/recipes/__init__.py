"""Recipes build a command's objects from a checked config. `task` chooses the recipe."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from lever_grpo.config.schema import Config
from lever_grpo.runs.export import Export

if TYPE_CHECKING:
    import torch

    from lever_grpo.diagnostics.doctor import PolicyChecks
    from lever_grpo.episodes.runner import Runner
    from lever_grpo.policies.protocol import Policy
    from lever_grpo.runs.context import RunContext
    from lever_grpo.tasks.protocol import Task
    from lever_grpo.training.module import StageModule

_MODULES = {"language": "lever_grpo.recipes.language", "selector": "lever_grpo.selector.recipe"}


class Trained(Protocol):
    """A trained policy, as `lever_grpo.load` returns it."""

    def predict_file(self, source: str, beside: Path | None = None) -> list[dict[str, Any]]:
        """Predict for each row of a file. Extra files, such as masks, go into `beside`."""


class Recipe(Protocol):
    """What a recipe's module provides for its kind of policy."""

    CHECKS: "PolicyChecks"

    def build(self, config: Any, device: "torch.device") -> "tuple[Policy[Any], Task[Any]]":
        """Load the policy to train, and its task."""

    def calibrate(self, policy: Any, task: Any) -> None:
        """Fit the policy to its device and its task, once it is where it will train."""

    def make_runner(self, config: Any, policy: Any, task: Any) -> "Runner[Any]":
        """Build the runner that makes the policy's rollouts, with its sampler."""

    def supervised_stage(self, config: Any, context: "RunContext") -> "StageModule | None":
        """Build the RCE or SFT stage, or return None if the config skips it."""

    def reopen(
        self, config: Any, export: Export | None, device: "torch.device"
    ) -> "tuple[Policy[Any], Task[Any]]":
        """Load a finished run's policy or else the untrained one, and a task with the test data."""

    def untrained(
        self, config: Any, record: dict[str, Any], device: "torch.device"
    ) -> "Policy[Any]":
        """Load the policy as the run with this record began, to take a checkpoint's weights."""

    def load(self, config: Any, export: Path, device: "torch.device") -> Trained:
        """Load a finished run's policy for use, without any of its data."""


def recipe_for(config: Config) -> Recipe:
    """Import the recipe that the config's `task` names."""
    return cast(Recipe, importlib.import_module(_MODULES[config.task]))
