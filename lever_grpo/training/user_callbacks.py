"""The user's Lightning callbacks, loggers and profiler."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pytorch_lightning import Callback, profilers
from pytorch_lightning.callbacks import ModelCheckpoint, WeightAveraging
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger

from lever_grpo.config.schema import Config
from lever_grpo.config.targets import build_target
from lever_grpo.errors import UserError
from lever_grpo.runtime.extras import require

Part = TypeVar("Part")
_PROFILERS = {
    "simple": profilers.SimpleProfiler,
    "advanced": profilers.AdvancedProfiler,
    "pytorch": profilers.PyTorchProfiler,
}


class UserCallbacks:
    """What the config and `fit` add to each stage's trainer. One instance serves both stages."""

    def __init__(self, config: Config, folder: Path, given: Sequence[Any] = ()) -> None:
        self.folder = folder
        self.profiler = config.profiler
        built = [build_target(f"callbacks.{name}", x) for name, x in config.callbacks.items()]
        self.callbacks = [_of_class(Callback, each) for each in (*built, *given)]
        self.loggers = _loggers(config, folder)
        monitors = (callback for callback in self.callbacks if hasattr(callback, "monitor"))
        self._first_states = [(each, copy.deepcopy(each.state_dict())) for each in monitors]
        averages = any(isinstance(callback, WeightAveraging) for callback in self.callbacks)
        if averages and config.trainer.strategy in ("fsdp", "deepspeed"):
            raise UserError("Lightning's WeightAveraging can't average sharded weights.")

    def begin_stage(self, stage: str, saved: Mapping[str, Any]) -> None:
        """Make the callbacks that monitor a metric start afresh, and load any `saved` states."""
        for callback, state in self._first_states:
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath = state["dirpath"] or str(self.folder / "checkpoints" / stage)
                state = state | {"dirpath": callback.dirpath}
            callback.load_state_dict(copy.deepcopy(state))
        for callback in self.callbacks:
            if saved.get(callback.state_key):
                callback.load_state_dict(saved[callback.state_key])

    def trainer_options(self, stage: str, loggers: Sequence[Logger]) -> dict[str, Any]:
        """Return the arguments that give a stage's trainer the loggers and the profiler."""
        options: dict[str, Any] = {"default_root_dir": self.folder}
        if self.callbacks and loggers:  # for what the callbacks log themselves
            options["logger"] = list(loggers)
        if self.profiler:
            options["profiler"] = _PROFILERS[self.profiler](self.folder / "profile", stage)
        return options


def _loggers(config: Config, folder: Path) -> list[Logger]:
    """Build the run's loggers other than W&B."""
    loggers = [build_target(f"loggers.{name}", x) for name, x in config.loggers.items()]
    if config.logger.kind == "tensorboard":
        require("tensorboard", extra="tensorboard")
        loggers.append(TensorBoardLogger(folder, "tensorboard", "", default_hp_metric=False))
    elif config.logger.kind == "csv":  # each resume gets a version, which Lightning would erase
        loggers.append(CSVLogger(folder, "csv"))
    return [_of_class(Logger, each) for each in loggers]  # type: ignore[type-abstract]


def _of_class(base: type[Part], part: object) -> Part:
    if not isinstance(part, base):
        kind = part if isinstance(part, type) else type(part)
        raise UserError(
            f"{kind.__module__}.{kind.__name__} was given where an instance of pytorch_lightning's "
            f"{base.__name__} is needed."
        )
    return part
