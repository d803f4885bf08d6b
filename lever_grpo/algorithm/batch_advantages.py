"""Advantages that depend on a whole step's rollouts, and not on one group's rewards alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lever_grpo.algorithm.advantages import centered


@dataclass(frozen=True)
class ScoredRollouts:
    """All rollouts of a step that have a reward, from all ranks, with each group's side by side.

    A row is one rollout. Tensors are [rows] unless their comment says otherwise.
    """

    rewards: Tensor
    terms: Mapping[str, Tensor]  # each unweighted term by its name, with NaN where it has no value
    groups: Tensor  # the index of each row's group
    correct: Tensor
    truncated: Tensor
    actions: Tensor  # [rows, actions]: token ids, or a selector's picks, padded with 0
    loss_mask: Tensor  # [rows, actions]: true where the policy chose the action

    @property
    def lengths(self) -> Tensor:
        """The number of actions that the policy chose in each row."""
        return self.loss_mask.sum(-1)

    def within_groups(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Apply a function to each group's part of `values`, [rows], and join the results."""
        sizes = self.groups.unique_consecutive(return_counts=True)[1].tolist()
        return torch.cat([function(part) for part in values.split(sizes)])


def batch_zscore(rollouts: ScoredRollouts, std_floor: float = 0.1) -> Tensor:
    """Return each reward less its group's mean, over the whole step's std, [rows]."""
    spread = rollouts.rewards.std().clamp(min=std_floor)
    return rollouts.within_groups(centered, rollouts.rewards) / spread
