"""What happens between a stage's steps: logging, validation and checkpoints."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback

from lever_grpo import ranks
from lever_grpo.runs import checkpoints
from lever_grpo.runs.journal import Journal
from lever_grpo.stages.module import StageModule
from lever_grpo.stages.validation import Keeper


class Supervisor(Callback):
    def __init__(
        self,
        module: StageModule,
        keeper: Keeper,
        journal: Journal,
        checkpoint: Path,
        steps_before: int,
        advance: Callable[..., None],
    ) -> None:
        self.module = module
        self.keeper = keeper
        self.journal = journal
        self.checkpoint = checkpoint
        self.steps_before = steps_before
        self.advance = advance
        self._saved_at = time.monotonic()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        steps, done = outputs["steps"], self.module.steps_done
        first = done - len(steps) + 1
        for step, metrics in enumerate(steps, first):
            line = {"stage_step": step, **metrics}
            self.journal.log_step(self.module.stage, self.steps_before + step, line)
        self.advance(len(steps), self._note(steps[-1]))
        if any(step % self.module.eval_every == 0 for step in range(first, done + 1)):
            self.keeper.validate(done)
        ranks.on_first(self._save_if_due)

    def _save_if_due(self) -> None:
        waited = time.monotonic() - self._saved_at
        ending = self.module.finished or self.module.trainer.received_sigterm
        if ending or waited >= self.module.config.checkpoint.every_seconds:
            checkpoints.save(
                self.checkpoint, self.module.snapshot() | {"best": self.keeper.snapshot()}
            )
            self._saved_at = time.monotonic()

    def _note(self, metrics: dict[str, Any]) -> str:
        shown = [(label, metrics.get(key)) for label, key in self.module.headline]
        return " ".join(f"{label} {value:.2f}" for label, value in shown if value is not None)
