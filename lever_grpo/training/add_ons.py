"""The user's Lightning callbacks, loggers and profiler, and how a stage is shown to them."""

import copy
import io
import pickle
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from pytorch_lightning import Callback, Trainer, profilers
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger

from lever_grpo.config.functions import blaming, find
from lever_grpo.config.schema import Config, Target
from lever_grpo.errors import UserError
from lever_grpo.runtime import console, secrets
from lever_grpo.runtime.extras import require
from lever_grpo.training.module import StageModule

Part = TypeVar("Part")
_PROFILERS = {
    "simple": profilers.SimpleProfiler,
    "advanced": profilers.AdvancedProfiler,
    "pytorch": profilers.PyTorchProfiler,
}


class AddOns:
    """What the config and `fit` add to each stage's Lightning trainer."""

    def __init__(self, config: Config, folder: Path, callbacks: Sequence[Any] = ()) -> None:
        self.folder, self.profiler = folder, config.profiler
        built = [_build(f"callbacks.{name}", target) for name, target in config.callbacks.items()]
        self.callbacks = [_of_class(Callback, each) for each in (*built, *callbacks)]
        if any(isinstance(callback, Checkpoint) for callback in self.callbacks):
            raise UserError(
                "A run writes its own checkpoints, so it takes no ModelCheckpoint. Set "
                "checkpoint.every_steps, checkpoint.keep and checkpoint.metric."
            )
        monitors = (callback for callback in self.callbacks if hasattr(callback, "monitor"))
        self._first_states = [(each, copy.deepcopy(each.state_dict())) for each in monitors]
        built = [_build(f"loggers.{name}", target) for name, target in config.loggers.items()]
        self.loggers: list[Logger] = [_of_class(Logger, each) for each in built]  # type: ignore[type-abstract]
        if config.logger.kind == "tensorboard":
            require("tensorboard", extra="tensorboard")
            self.loggers.append(
                TensorBoardLogger(folder, "tensorboard", "", default_hp_metric=False)
            )
        elif config.logger.kind == "csv":  # each resume gets a version, which Lightning would erase
            self.loggers.append(CSVLogger(folder, "csv"))

    def begin_stage(self) -> None:
        """Make the callbacks that monitor a metric forget the stage before."""
        for callback, state in self._first_states:
            callback.load_state_dict(copy.deepcopy(state))

    def trainer_options(self, stage: str, loggers: Sequence[Logger]) -> dict[str, Any]:
        """Return the arguments that give a stage's trainer the loggers and the profiler."""
        options: dict[str, Any] = {"default_root_dir": self.folder}
        if self.callbacks and loggers:  # the run's own metrics reach the loggers directly
            options |= {"logger": list(loggers), "log_every_n_steps": 1}
        if self.profiler:
            options["profiler"] = _PROFILERS[self.profiler](self.folder / "profile", stage)
        return options

    def after_validation(self, module: StageModule, metrics: Mapping[str, float]) -> None:
        """Publish a validation's metrics, and call the hook that Lightning calls after its own."""
        if self.callbacks and (trainer := module._trainer):
            _publish(trainer, {f"val/{name}": value for name, value in metrics.items()})
            for callback in self.callbacks:
                callback.on_validation_end(trainer, module)

    def state_dict(self) -> dict[str, Any]:
        """Return the callbacks' states, as far as they can be loaded without running code."""
        states = {}
        for callback in self.callbacks:
            try:
                torch.save(callback.state_dict(), buffer := io.BytesIO())
                states[callback.state_key] = torch.load(
                    io.BytesIO(buffer.getvalue()), weights_only=True
                )
            except (pickle.PickleError, AttributeError, TypeError):
                console.warn(f"{callback.state_key} is not saved: its state is not plain values.")
        return states

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Give each callback the state that it had, if it was part of the run then."""
        for callback in self.callbacks:
            if state := saved.get(callback.state_key):
                callback.load_state_dict(state)


@dataclass(eq=False)
class PublishingCallback(Callback):
    """Puts a stage's metrics, step and learning rate where Lightning's callbacks look for them."""

    steps_before: int  # of earlier stages

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.on_train_batch_start(trainer, module)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self._set_step(trainer, module)
        trainer.fit_loop.epoch_loop._batches_that_stepped += 1  # the step that is about to be made
        trainer.optimizers[0].param_groups[0]["lr"] = module.learning_rate(module.steps_done)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self._set_step(trainer, module)
        _publish(trainer, outputs["steps"][-1].metrics)

    def _set_step(self, trainer: Any, module: StageModule) -> None:
        """Set `global_step` and the loggers' step, which Lightning starts anew in each fit."""
        loop, step = trainer.fit_loop.epoch_loop, self.steps_before + module.steps_done
        loop.manual_optimization.optim_step_progress.total.completed = step
        loop._batches_that_stepped = step


def _publish(trainer: Trainer, metrics: Mapping[str, Any]) -> None:
    present = {name: value for name, value in metrics.items() if value is not None}
    trainer.callback_metrics.update({name: torch.tensor(float(x)) for name, x in present.items()})


def _build(key: str, target: Target) -> Any:
    """Call the class that a section's `_target_` names, with the section's other keys."""
    arguments = secrets.revealed(target)
    if not isinstance(name := arguments.pop("_target_", None), str):
        raise UserError(f"{key} needs a _target_, such as FILE.py:CLASS or PACKAGE.CLASS.")
    with blaming(f"{key}, which is {name},"):
        return (find(name) if ":" in name else pkgutil.resolve_name(name))(**arguments)


def _of_class(base: type[Part], part: object) -> Part:
    if not isinstance(part, base):
        kind = part if isinstance(part, type) else type(part)
        raise UserError(
            f"{kind.__module__}.{kind.__name__} was given where an instance of pytorch_lightning's "
            f"{base.__name__} is needed."
        )
    return part
