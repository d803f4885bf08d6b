"""What happens between a stage's steps: logging, validation, the doctor and checkpoints."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback

from lever_grpo import ranks
from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.diagnostics.evidence import Step
from lever_grpo.errors import Stopped, Unscorable
from lever_grpo.runs import checkpoints
from lever_grpo.runs.journal import Journal
from lever_grpo.stages.module import StageModule
from lever_grpo.stages.validation import Keeper


def steps_of(module: StageModule, outputs: dict[str, Any]) -> list[Step]:
    """The optimiser steps of the batch that has just ended."""
    first = module.steps_done - len(outputs["steps"]) + 1
    shared = outputs["groups"], outputs["advantages"]
    return [
        Step(module.stage, module.title, number, number > first, *shared, metrics)
        for number, metrics in enumerate(outputs["steps"], first)
    ]


@dataclass(eq=False)
class Supervisor(Callback):
    module: StageModule
    keeper: Keeper
    doctor: Doctor
    journal: Journal
    checkpoint: Path
    steps_before: int
    advance: Callable[..., None]
    _saved_at: float = field(default_factory=time.monotonic)
    _interrupted: bool = False

    @contextmanager
    def deferring_ctrl_c(self) -> Iterator[None]:
        """The first waits for the step's end, so that it can be saved. A second does not."""

        def note(*_: object) -> None:
            self._interrupted = True
            signal.signal(signal.SIGINT, before)
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to end at once.\n")

        before = signal.getsignal(signal.SIGINT)
        is_ours = callable(before) and threading.current_thread() is threading.main_thread()
        if is_ours:
            signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            if is_ours:
                signal.signal(signal.SIGINT, before)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        module.cursor += 1
        steps = steps_of(module, outputs)
        for step in steps:
            line = {"stage_step": step.number, **step.metrics}
            self.journal.log_step(step.stage, self.steps_before + step.number, line)
        self.advance(len(steps), self._note(steps[-1]))
        if any(step.number % module.eval_every == 0 for step in steps):
            self.keeper.validate(module.steps_done)
        for step in steps:
            self.doctor.after_step(step, is_last=step.number == module.total_steps)
        interrupted = any(ranks.gather(lambda: self._interrupted))
        ranks.on_first(self._save if interrupted else self._save_if_due)
        if interrupted:
            raise KeyboardInterrupt

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """Both come between two optimiser steps, and on every rank."""
        if isinstance(exception, Stopped | Unscorable) and module.steps_done:
            ranks.on_first(self._save)

    def _save_if_due(self) -> None:
        waited = time.monotonic() - self._saved_at
        ending = self.module.finished or self.module.trainer.received_sigterm
        if ending or waited >= self.module.config.checkpoint.every_seconds:
            self._save()

    def _save(self) -> None:
        others = {"best": self.keeper.snapshot(), "doctor": self.doctor.snapshot()}
        checkpoints.save(self.checkpoint, self.module.snapshot() | others)
        self._saved_at = time.monotonic()

    def _note(self, step: Step) -> str:
        shown = [(label, step.metrics.get(key)) for label, key in self.module.headline]
        return " ".join(f"{label} {value:.2f}" for label, value in shown if value is not None)
