"""The Lightning callbacks that log a stage's steps, and show them to the doctor."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytorch_lightning import Callback

from lever_grpo.config.language import Completions
from lever_grpo.core.steps import Step
from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.runs import completions
from lever_grpo.runs.metrics_logger import MetricsLogger
from lever_grpo.runtime import ranks
from lever_grpo.training.module import StageModule


@dataclass(eq=False)
class RunLog(Callback):
    """Writes each step's metrics to metrics.jsonl and the loggers, and advances the bar."""

    logger: MetricsLogger
    advance: Callable[..., None]

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        [step] = outputs["steps"]
        line = {"stage_step": step.number, **step.metrics}
        every = trainer.log_every_n_steps
        ranks.on_rank_zero(
            lambda: self.logger.log_step(step.stage, trainer.global_step, line, every)
        )
        values = ((label, step.metrics.get(key)) for label, key in module.progress_metrics)
        shown = {label: value for label, value in values if value is not None}  # a label's last
        self.advance(1, " ".join(f"{label} {value:.2f}" for label, value in shown.items()))


@dataclass(eq=False)
class CompletionsLog(Callback):
    """Writes some of GRPO's groups to completions.jsonl and W&B, now and then and at both ends."""

    settings: Completions
    logger: MetricsLogger

    def on_train_start(self, trainer: Any, module: Any) -> None:
        path = self.logger.folder.completions
        ranks.on_rank_zero(lambda: completions.rewind_groups(path, module.steps_done))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        every = self.settings.every_steps
        is_at_an_end = module.finished or module.steps_done == module.data.repeats
        if every and (is_at_an_end or module.has_passed(every)):
            ranks.on_rank_zero(lambda: self._write(outputs["steps"][0], module))

    def _write(self, step: Step, module: StageModule) -> None:
        lines = completions.group_lines(step, module.task, self.settings)
        completions.append_groups(self.logger.folder.completions, lines, self.settings.max_mb)
        if tracker := self.logger.tracker:  # the rows' pictures are costly to draw
            rows = completions.table_rows(lines, module.task)
            tracker.log_rows("train/completions", rows, module.trainer.global_step)


@dataclass(eq=False)
class DoctorCallback(Callback):
    """Has the doctor check each step, at the end of its batch, where a stop can be resumed."""

    doctor: Doctor
    _unchecked: list[Step] = field(default_factory=list)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self._unchecked += outputs["steps"]
        while self._unchecked and not module.is_mid_batch:
            step = self._unchecked.pop(0)
            self.doctor.after_step(step, is_last=step.number == module.data.total_steps)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["doctor"] = self.doctor.state_dict()
