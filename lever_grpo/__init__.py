"""GRPO experiments on Hydra and PyTorch Lightning."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lever_grpo.errors import Stopped, UserError

__all__ = ["Run", "Stopped", "UserError", "fit", "load"]

# The functions import what they need, so that the commands can refuse a bad setting at once.


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    _objects: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # of `fit`

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of its summary.json."""
        from lever_grpo.runs.folder import RunFolder

        return RunFolder(self.folder).summary()

    def load(self, device: str = "cpu", step: int | Literal["last"] | None = None) -> Any:
        """Return its trained policy, or the policy of a step that it has kept."""
        from lever_grpo.config.objects import providing

        with providing(self._objects):
            return load(self.folder, device, step=step)

    def evaluate(
        self, overrides: Sequence[str] = (), output_dir: str | Path | None = None
    ) -> dict[str, Any]:
        """Do what the command `evaluate` does, with the run's objects, and return the summary."""
        from lever_grpo.commands.fitting import evaluate_run

        return Run(evaluate_run(self.folder, overrides, self._objects, output_dir)).summary


def fit(
    overrides: Sequence[str] = (),
    *,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    test_dataset: Any = None,
    reward_funcs: Sequence[Callable[..., Any] | str] | Callable[..., Any] | None = None,
    tools: Sequence[Callable[..., Any] | tuple[Mapping[str, Any], Callable[..., Any]]]
    | None = None,
    environment_factory: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
    agent: Callable[..., Awaitable[float | None]] | None = None,
    callbacks: Sequence[Any] | None = None,
    output_dir: str | Path | None = None,
) -> Run:
    """Do what the command `train` does with these overrides, and return the run.

    Each data set is a `datasets.Dataset` or a list of dicts. The two held-out ones may also be
    dicts of named sets. `reward_funcs`, `tools` and `environment_factory` are as TRL takes them,
    and `callbacks` are Lightning's. `agent` is what `environment.agent` would name.

    Raises `UserError` for a mistake in the settings or the inputs, and `Stopped` if the doctor
    stops the run.
    """
    from lever_grpo.commands.fitting import Functions, fit_run

    datasets = {
        "train_dataset": train_dataset,
        "eval_dataset": eval_dataset,
        "test_dataset": test_dataset,
    }
    functions = Functions(reward_funcs, tools, environment_factory, agent)
    return Run(*fit_run(overrides, datasets, functions, callbacks or (), output_dir))


def load(
    run: str | Path,
    device: str = "cpu",
    cache_dir: str | Path | None = None,
    step: int | Literal["last"] | None = None,
) -> Any:
    """Return the trained policy of a run or of its `export` folder, or that of a kept step."""
    import torch

    from lever_grpo.commands.exporting import lasting_export
    from lever_grpo.config.files import default_cache_dir
    from lever_grpo.config.parse import parse
    from lever_grpo.recipes import recipe_for
    from lever_grpo.runs.export import Export

    export = Export(run) if step is None else Export(lasting_export(run, step), run)
    config = parse(export.values | {"cache_dir": str(cache_dir or default_cache_dir())})
    return recipe_for(config).load(config, export.path, torch.device(device))
