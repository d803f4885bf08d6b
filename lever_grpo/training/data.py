"""The LightningDataModule of a stage: a batch for each optimiser step, and the validation set."""

from collections.abc import Sequence
from typing import Any

from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from lever_grpo.core.rollouts import Example
from lever_grpo.training.plan import Batch, Plan


class StageData(LightningDataModule):
    """Serves each batch of a plan `repeats` times in a row, from the step `first_step` on.

    Every rank gets whole batches, and they divide the work within a step. All of the stage's epochs
    are one epoch to Lightning.
    """

    def __init__(
        self, plan: Plan, val: Sequence[Example], repeats: int = 1, first_step: int = 0
    ) -> None:
        super().__init__()
        self.plan = plan
        self.val = val
        self.repeats = repeats
        self.first_step = first_step

    @property
    def total_steps(self) -> int:
        """The number of optimiser steps in the whole stage."""
        return len(self.plan) * self.repeats

    def train_dataloader(self) -> DataLoader[Batch]:
        steps = range(self.first_step, self.total_steps)
        return DataLoader(_BatchesByStep(self.plan, self.repeats), batch_size=None, sampler=steps)

    def val_dataloader(self) -> DataLoader[Batch]:
        """Return one batch of all examples, which the sampler divides to fit its memory."""
        batches: Any = [Batch(self.val)]
        return DataLoader(batches, batch_size=None)


class _BatchesByStep(Dataset[Batch]):
    def __init__(self, plan: Plan, repeats: int) -> None:
        self.plan = plan
        self.repeats = repeats

    def __getitem__(self, step: int) -> Batch:
        return self.plan[step // self.repeats]
