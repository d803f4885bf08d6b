"""The Lightning Trainer of one stage, whose checkpoints any strategy can resume."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lever_grpo.errors import Paused, Stopped, Unscorable, UserError
from lever_grpo.runs import checkpoints
from lever_grpo.runtime import console, ranks
from lever_grpo.training.module import StageModule


class StageTrainer(Trainer):
    """Fits one stage's module, under the run's own callbacks and then the user's.

    `global_step` counts on from the `steps_before` of earlier stages.
    """

    def __init__(
        self,
        module: StageModule,
        own_callbacks: Sequence[Callback],
        user_callbacks: Sequence[Callback] = (),
        steps_before: int = 0,
        **options: Any,
    ) -> None:
        def has(kind: type) -> bool:
            return any(isinstance(callback, kind) for callback in user_callbacks)

        self.module = module
        self.user_callbacks = user_callbacks
        self.steps_before = steps_before
        super().__init__(
            callbacks=[*own_callbacks, *user_callbacks],
            max_epochs=1,
            use_distributed_sampler=False,
            # After each step, the module says whether a validation is due.
            check_val_every_n_epoch=None,
            val_check_interval=1,
            num_sanity_val_steps=0,  # the pipeline has validated the start
            enable_checkpointing=has(Checkpoint),
            enable_progress_bar=has(ProgressBar),
            **{"logger": False, **options},
            **module.config.trainer.lightning_arguments(),
            **module.strategy.lightning_arguments(),
        )
        self.count_steps(module.steps_done)
        # Loggers get the number of the step that is under way, which counts from 1.
        self.fit_loop.epoch_loop._batches_that_stepped = steps_before + module.steps_done + 1

    def fit_stage(self) -> None:
        """Make the stage's remaining steps, and free its optimiser."""
        self.module.strategy.trainer = self
        try:
            self.fit(self.module, datamodule=self.module.data)
        except MisconfigurationException as error:
            raise UserError(f"Lightning can't use a callback or a logger: {error}") from error
        except SystemExit as end:  # Lightning's answer to Ctrl-C, which would hide what happened
            if isinstance(end.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
        except (Paused, Stopped, Unscorable):  # every rank raises these between steps
            self._free()
            raise
        self._free()

    def count_steps(self, steps_done: int) -> None:
        """Set `global_step`, which Lightning would start anew in each stage and each resume."""
        progress = self.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        progress.total.completed = self.steps_before + steps_done

    def is_stopping(self) -> bool:
        """Say whether a callback has ended the stage, which it may have done on one rank alone."""
        if self.user_callbacks:
            self.should_stop = any(ranks.all_gather(self.should_stop))
        return self.should_stop and self.global_step >= (self.min_steps or 0)

    def checkpoint(self) -> dict[str, Any]:
        """Return all that a resume needs, as tensors and plain values. Every rank calls it."""
        module = self.module
        checkpoint: dict[str, Any] = {
            "state_dict": module.state_dict(),
            "global_step": self.global_step,
            "steps_done": module.steps_done,
        }
        states = {callback.state_key: callback.state_dict() for callback in self.user_callbacks}
        checkpoint["callbacks"] = _plain_entries(states)
        for callback in self.callbacks:  # type: ignore[attr-defined]
            callback.on_save_checkpoint(self, module, checkpoint)
        checkpoint = _plain_entries(checkpoint) if self.user_callbacks else checkpoint
        module.on_save_checkpoint(checkpoint)
        return checkpoint

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, *_: Any) -> None:  # type: ignore[override]
        """Write a checkpoint as one file, for `ModelCheckpoint` and its like."""
        checkpoint = self.checkpoint()
        if weights_only:
            checkpoint = {x: checkpoint[x] for x in ("state_dict", "global_step", "steps_done")}
        checkpoints.save(Path(filepath), checkpoint, shard_above_gb=math.inf)

    def restore_callbacks(self, checkpoint: Mapping[str, Any]) -> None:
        """Show the user's callbacks the checkpoint that the stage resumes."""
        for callback in self.user_callbacks:
            callback.on_load_checkpoint(self, self.module, dict(checkpoint))

    def _free(self) -> None:
        # Lightning's objects refer to each other, and would hold these through the next stage.
        self.callbacks.clear()  # type: ignore[attr-defined]
        self.module.trainer = None
        self.module.strategy.end_stage()


def _plain_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out, with a warning, each entry that could not be loaded without running code."""
    plain = {name: value for name, value in entries.items() if checkpoints.is_plain(value)}
    for name in entries.keys() - plain.keys():
        console.warn(f"{name} is not saved: its state is not plain values.")
    return plain
