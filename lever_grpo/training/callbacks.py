"""The Lightning callbacks that log a stage's steps, show them to the doctor, and save them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback

from lever_grpo.config.language import Completions
from lever_grpo.core.steps import Step
from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.errors import Stopped, Unscorable
from lever_grpo.runs import checkpoints, completions, kept_steps
from lever_grpo.runs.metrics_logger import MetricsLogger
from lever_grpo.runtime import console, ranks
from lever_grpo.training.module import StageModule
from lever_grpo.training.signals import HeldSignals

_SAVING_SHARE = 0.05  # of the time between checkpoints, which is stretched to keep to it


@dataclass(eq=False)
class LoggingCallback(Callback):
    """Writes each step's metrics to the run's log, and advances the progress bar."""

    metrics_logger: MetricsLogger
    steps_before: int  # of earlier stages
    advance: Callable[..., None]

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        steps = outputs["steps"]
        ranks.on_rank_zero(lambda: self._write(steps))
        shown = [(label, steps[-1].metrics.get(key)) for label, key in module.progress_metrics]
        self.advance(len(steps), " ".join(f"{k} {v:.2f}" for k, v in shown if v is not None))

    def _write(self, steps: list[Step]) -> None:
        for step in steps:
            line = {"stage_step": step.number, **step.metrics}
            self.metrics_logger.log_step(step.stage, self.steps_before + step.number, line)


@dataclass(eq=False)
class CompletionsCallback(Callback):
    """Writes some of GRPO's groups to completions.jsonl and W&B, now and then and at both ends."""

    settings: Completions
    metrics_logger: MetricsLogger
    steps_before: int  # of earlier stages

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._path = self.metrics_logger.folder.completions
        ranks.on_rank_zero(lambda: completions.rewind_groups(self._path, module.steps_done))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        steps, every = outputs["steps"], self.settings.every_steps
        if every and (
            module.finished or any(x.number % every == 0 or x.number == 1 for x in steps)
        ):
            ranks.on_rank_zero(lambda: self._write(steps[-1], module))

    def _write(self, step: Step, module: StageModule) -> None:
        lines = completions.group_lines(step, module.task, self.settings)
        completions.append_groups(self._path, lines, self.settings.max_mb)
        rows, at = completions.table_rows(lines), self.steps_before + step.number
        self.metrics_logger.log_table("train/completions", rows, at)


@dataclass(eq=False)
class DoctorCallback(Callback):
    """Has the doctor check each step, which may stop the run."""

    doctor: Doctor

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        for step in outputs["steps"]:
            self.doctor.after_step(step, is_last=step.number == module.total_steps)


@dataclass(eq=False)
class CheckpointCallback(Callback):
    """Saves the stage now and then, at its end, and before a signal, a stop or an error.

    It has to come last, so that it saves what the other callbacks made of the step.
    """

    path: Path
    other_state: Callable[[], dict[str, Any]]  # what is saved beside the module's own
    metrics_logger: MetricsLogger
    signals: HeldSignals
    _saved_at: float = field(default_factory=time.monotonic)
    _saved_batches: int | None = None  # None until training has started
    _saving_seconds: float = 0.0  # that the last checkpoint took

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.signals.hold()  # Lightning has just put in a handler, which breaks into collectives
        self._saved_batches = module.batches_done

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        received = self.signals.take()
        every = module.config.checkpoint.every_seconds
        interval = every and max(every, self._saving_seconds / _SAVING_SHARE)
        is_due = time.monotonic() - self._saved_at >= interval
        by_rank = ranks.all_gather((is_due, trainer.should_stop))
        # A user's callback may have asked for the end on one rank alone.
        trainer.should_stop = any(should_stop for _, should_stop in by_rank)
        keep_every = module.stage == "grpo" and module.config.checkpoint.every_steps
        keeps = bool(keep_every and any(x.number % keep_every == 0 for x in outputs["steps"]))
        if by_rank[0][0] or received or module.finished or trainer.should_stop or keeps:
            self._save(module, keeps)
        self.signals.deliver(received)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        has_progress = self._saved_batches not in (None, module.batches_done)
        if not (has_progress and isinstance(exception, Exception)):
            return
        if not (isinstance(exception, Stopped | Unscorable) or ranks.is_shared(exception)):
            console.warn("The latest steps can't be saved, since one rank has failed alone.")
        elif module.is_mid_batch:
            console.warn("The latest steps can't be saved, since a batch is partly trained on.")
        else:
            try:
                self._save(module)
            except Exception as error:  # the first error is the one to end with
                console.warn(f"The latest steps can't be saved: {error}")

    def _save(self, module: StageModule, keeps: bool = False) -> None:
        began = time.monotonic()
        state = module.training_state() | self.other_state()
        # The log goes first, or a crash could lose lines for steps that are not made again.
        ranks.on_rank_zero(self.metrics_logger.flush)
        settings, folder = module.config.checkpoint, self.metrics_logger.folder
        if keeps:  # first, or a resume could begin after a step that was never kept
            kept = kept_steps.kept_path(folder, module.steps_done)
            checkpoints.save(kept, state, settings.shard_above_gb)
            ranks.on_rank_zero(lambda: kept_steps.drop_oldest(folder, settings.keep))
        checkpoints.save(self.path, state, settings.shard_above_gb)
        self._saved_at, self._saved_batches = time.monotonic(), module.batches_done
        self._saving_seconds = self._saved_at - began
