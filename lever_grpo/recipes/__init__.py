"""From a checked config to the objects that a command works with. `task` chooses the recipe."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from lever_grpo.config.schema import Config
from lever_grpo.runs.export import Export

if TYPE_CHECKING:
    import torch

    from lever_grpo.diagnostics.doctor import OwnChecks
    from lever_grpo.policies.protocol import Policy
    from lever_grpo.stages.module import StageModule
    from lever_grpo.tasks.protocol import Task


class Trained(Protocol):
    def predict_file(self, source: str, beside: Path | None = None) -> list[dict[str, Any]]: ...


class Recipe(Protocol):
    """A module of this package."""

    CHECKS: "OwnChecks"

    def build(self, config: Any, device: "torch.device") -> "tuple[Policy[Any], Task[Any]]": ...

    def pretraining(
        self, config: Any, policy: "Policy[Any]", task: "Task[Any]"
    ) -> "StageModule | None": ...

    def reopen(
        self, config: Any, export: Export, device: "torch.device"
    ) -> "tuple[Policy[Any], Task[Any]]":
        """The trained policy, and a task that holds the test data."""

    def load(self, config: Any, export: Path, device: "torch.device") -> Trained: ...


def recipe_for(config: Config) -> Recipe:
    return cast(Recipe, importlib.import_module(f"{__name__}.{config.task}"))
