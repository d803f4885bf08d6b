"""The old log-probs of stored rollouts, which are the denominator of offline GRPO's ratio."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lever_grpo.core.rollouts import Group
from lever_grpo.policies.micro_batches import micro_batches
from lever_grpo.runs.context import RunContext


class OldPolicy:
    """The log-probs of every stored rollout under the policy as the present epoch began.

    No policy of ours sampled these rollouts, so that policy stands for their sampler.
    """

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.epoch = -1
        self.log_probs: dict[int, list[list[float]]] = {}  # by example: [rollouts][actions]

    @torch.no_grad()
    def refresh(self, stored_groups: Sequence[Group], epoch: int) -> None:
        """Compute the log-probs again if a new epoch has begun."""
        if epoch == self.epoch:
            return
        self.epoch, self.log_probs, context = epoch, {}, self.context
        groups = [group.scored() for group in stored_groups]
        size = context.config.optimizer.micro_batch_size
        for part in micro_batches(
            groups, context.policy.memory.micro_batch_limit(groups, size), 0, 1
        ):
            output = context.strategy.forward(part.examples, part.rollouts, context.temperature)
            rows = iter(output.log_probs.where(output.loss_mask, 0).tolist())
            for example, rollouts in zip(part.examples, part.rollouts, strict=True):
                unpadded = [next(rows)[: len(rollout.actions)] for rollout in rollouts]
                self.log_probs.setdefault(example.id, []).extend(unpadded)

    def log_probs_by_row(self, groups: Sequence[Group]) -> dict[int, Tensor]:
        """Return each rollout's log-probs, [actions], by its place among these groups' rollouts."""
        rows = [row for group in groups for row in self.log_probs.get(group.example.id, [])]
        return dict(enumerate(map(torch.tensor, rows)))

    def expected_reward(self, groups: Sequence[Group]) -> float | None:
        """Return the groups' mean reward, with each rollout weighted by its probability.

        Stored rewards never change, so progress shows only in how the policy weighs them.
        """
        means = [
            torch.tensor([sum(row) for row in self.log_probs[group.example.id]]).softmax(0)
            @ torch.tensor(group.rewards)
            for group in groups
            if group.rollouts
        ]
        return float(torch.stack(means).mean()) if means else None

    def state_dict(self) -> dict[str, Any]:
        """Return the log-probs and their epoch, for a checkpoint."""
        return {"epoch": self.epoch, "log_probs": self.log_probs}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.epoch, self.log_probs = saved["epoch"], saved["log_probs"]
