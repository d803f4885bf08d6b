"""The callback that saves a stage, and that lets signals and the time limit end it after that."""

import time
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.callbacks import WeightAveraging

from lever_grpo.errors import Paused, Stopped, Unscorable
from lever_grpo.runs import checkpoints, kept_steps
from lever_grpo.runs.metrics_logger import MetricsLogger
from lever_grpo.runtime import console, ranks
from lever_grpo.training.module import StageModule
from lever_grpo.training.signals import HeldSignals

_SAVING_SHARE = 0.05  # of the time between checkpoints, which is stretched to keep to it


class Checkpointing(Callback):
    """Saves the stage now and then, at its end, and before a signal, a stop or an error.

    It acts between two batches, when validation and all callbacks are done with the first. So it
    has to be the trainer's first callback. `deadline` is on the clock of `time.monotonic`.
    """

    def __init__(self, logger: MetricsLogger, signals: HeldSignals, deadline: float) -> None:
        self.logger = logger
        self.signals = signals
        self.deadline = deadline
        self._saved_at = time.monotonic()
        self._saved_step: int | None = None  # None until training has started
        self._saving_seconds = 0.0  # that the last checkpoint took

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.signals.hold()  # Lightning has just put in a handler, which breaks into collectives
        self._saved_step = module.steps_done

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        if module.is_mid_batch or module.steps_done == self._saved_step:
            return
        received = self.signals.take()
        every = module.config.checkpoint.every_seconds
        interval = every and max(every, self._saving_seconds / _SAVING_SHARE)
        now = time.monotonic()
        clock = now - self._saved_at >= interval, now >= self.deadline
        is_due, is_time_up = ranks.on_rank_zero(lambda: clock)
        if is_due or is_time_up or received or _is_kept(module):
            self._save(module)
        self.signals.deliver(received)
        if is_time_up:
            raise Paused

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._save(module)
        self.signals.deliver(self.signals.take())

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        has_progress = self._saved_step not in (None, module.steps_done)
        if not (has_progress and isinstance(exception, Exception)):
            return
        averages = any(isinstance(x, WeightAveraging) for x in trainer.user_callbacks)
        if not (isinstance(exception, Stopped | Unscorable) or ranks.is_shared(exception)):
            console.warn("The latest steps can't be saved, since one rank has failed alone.")
        elif module.is_mid_batch:
            console.warn("The latest steps can't be saved, since a batch is partly trained on.")
        elif averages and module.is_validating:
            console.warn("The latest steps can't be saved, since the averaged weights are in use.")
        else:
            try:
                self._save(module)
            except Exception as error:  # the first error is the one to end with
                console.warn(f"The latest steps can't be saved: {error}")

    def _save(self, module: StageModule) -> None:
        began = time.monotonic()
        checkpoint = module.trainer.checkpoint()
        # The log goes first, or a crash could lose lines for steps that are not made again.
        ranks.on_rank_zero(self.logger.flush)
        settings = module.config.checkpoint
        folder = self.logger.folder
        if _is_kept(module):  # first, or a resume could begin after a step that was never kept
            kept = kept_steps.kept_path(folder, module.steps_done)
            checkpoints.save(kept, checkpoint, settings.shard_above_gb)
            ranks.on_rank_zero(lambda: kept_steps.drop_oldest(folder, settings.keep))
        checkpoints.save(folder.checkpoint(module.stage), checkpoint, settings.shard_above_gb)
        self._saved_step = module.steps_done
        self._saved_at = time.monotonic()
        self._saving_seconds = self._saved_at - began


def _is_kept(module: StageModule) -> bool:
    every = module.config.checkpoint.every_steps
    return bool(module.stage == "grpo" and every and module.has_passed(every))
