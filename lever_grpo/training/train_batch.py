"""The rollouts that a GRPO step trains on, with all that their loss needs beside the policy."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lever_grpo.algorithm.loss import LossInputs
from lever_grpo.core.rollouts import Group
from lever_grpo.policies.protocol import PolicyOutput


class TrainBatch:
    """Scored groups, whose rollouts are its rows, with an advantage and a loss weight for each.

    `advantages` has each group's [rollouts], or [rollouts, actions] if each action has its own.
    `loss_weights` is [rows]. Tied groups have no policy gradient, and are left out unless
    `keeps_tied`.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        advantages: Sequence[Tensor],
        loss_weights: Tensor,
        keeps_tied: bool,
        device: torch.device,
    ) -> None:
        is_kept = [len(values) > 0 and bool(keeps_tied or values.any()) for values in advantages]
        sizes = torch.tensor(list(map(len, advantages)))
        rows = torch.tensor(is_kept).repeat_interleave(sizes)
        self.groups = list(compress(groups, is_kept))
        self.rollouts = [rollout for group in self.groups for rollout in group.rollouts]
        self.advantages = torch.column_stack([torch.cat([*advantages])[rows]]).to(device)
        self.loss_weights = loss_weights[rows].to(device)
        self.tasks = [group.example.task for group in self.groups for _ in group.rollouts]
        self.chosen_by_task: Counter[str] = Counter()
        for task, rollout in zip(self.tasks, self.rollouts, strict=True):
            self.chosen_by_task[task] += rollout.chosen_count
        self.chosen_count = self.chosen_by_task.total()
        self.old_log_probs: dict[int, Tensor] = {}  # by row: [actions]
        self.reference_outputs: dict[tuple[int, ...], PolicyOutput] = {}  # by micro-batch
        self.is_fresh = True  # whether the weights are still those that sampled the rollouts

    def loss_inputs(self, output: PolicyOutput, rows: list[int], beta: float) -> LossInputs:
        """Put the policy's output for some rows together with what else their loss needs."""
        # Fresh rollouts have no old log-probs yet. The weights that sampled them also make their
        # first pass here, so that pass supplies them, with no extra work and no rounding gap.
        for row, log_probs in zip(rows, output.log_probs.detach(), strict=True):
            if self.is_fresh or row not in self.old_log_probs:  # as a new filler's row is not
                self.old_log_probs[row] = log_probs[: len(self.rollouts[row].actions)]
        sampled = [self.rollouts[row].log_probs for row in rows]
        width = output.log_probs.shape[1]

        def padded(values: list[Tensor]) -> Tensor:
            return pad_sequence(values, batch_first=True).to(output.log_probs)

        return LossInputs(
            log_probs=output.log_probs,
            old_log_probs=padded([self.old_log_probs[row] for row in rows]),
            sampler_log_probs=padded([*map(torch.tensor, sampled)]) if all(sampled) else None,
            reference_log_probs=output.reference_log_probs,
            entropy=output.entropy,
            kl=output.kl,
            beta=beta,
            advantages=self.advantages[rows, :width].expand(-1, width),
            loss_mask=output.loss_mask,
            loss_weights=self.loss_weights[rows],
        )
