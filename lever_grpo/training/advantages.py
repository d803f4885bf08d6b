"""A step's advantages, from an estimator of one group's rewards or of all the step's rollouts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lever_grpo import algorithm
from lever_grpo.algorithm.advantages import ESTIMATORS
from lever_grpo.algorithm.batch_advantages import ScoredRollouts, batch_zscore
from lever_grpo.config.algorithm import Advantage
from lever_grpo.config.functions import bind, blaming, signature_of
from lever_grpo.core.rollouts import Group
from lever_grpo.policies.protocol import padded_loss_mask


class StepAdvantages:
    """The estimator that the config names, with its clamp, its scale and checks on its result."""

    def __init__(self, settings: Advantage) -> None:
        built_in = {**ESTIMATORS, "batch_zscore": batch_zscore}
        self.settings, left_over = settings, settings.left_over("scale", "limit")
        arguments = settings.arguments("scale", "limit", *left_over)
        self.estimator = bind("advantage", settings.name, built_in, arguments, left_over)
        self.takes_batch = next(iter(signature_of(self.estimator).parameters)) == "rollouts"
        self.subject = f"The advantage {settings.name}"
        if not self.takes_batch:
            self.subject += ", which gets one group's rewards unless it takes `rollouts`,"

    def __call__(self, groups: Sequence[Group]) -> list[Tensor]:
        """Return each scored group's advantages: [rollouts], or [rollouts, the step's actions]."""
        scale, limit = self.settings.scale, self.settings.limit
        if not self.takes_batch:
            return [algorithm.advantages(g.rewards, self._of_group, scale, limit) for g in groups]
        sizes = [len(group.rollouts) for group in groups]
        if sum(sizes) < 2:
            return list(map(torch.zeros, sizes))
        rollouts = scored_rollouts(groups)
        values = self._checked(rollouts, rollouts.rewards.shape, rollouts.loss_mask)
        return list((values.clamp(-limit, limit) * scale).float().split(sizes))

    def _of_group(self, rewards: Tensor) -> Tensor:
        return self._checked(rewards, rewards.shape).to(rewards)

    def _checked(self, argument: Any, shape: torch.Size, mask: Tensor | None = None) -> Tensor:
        """Call the estimator. Its result has to have this shape, or else that of any `mask`."""
        with blaming(self.subject) as fault:
            values = self.estimator(argument)
        if not isinstance(values, Tensor):
            raise fault(f"returned a {type(values).__name__}, not a tensor")
        shapes = [shape] if mask is None else [shape, mask.shape]
        if values.shape not in shapes:
            wanted = " or ".join(str(list(each)) for each in shapes)
            raise fault(f"returned the shape {list(values.shape)}, not {wanted}")
        if mask is not None and values.ndim == 2:
            values = values.where(mask, 0)
        if not values.isfinite().all():
            raise fault("returned NaN or infinity, as dividing by a tied group's spread of 0 does")
        return values.detach()


def scored_rollouts(groups: Sequence[Group]) -> ScoredRollouts:
    """Lay out groups whose rollouts all have a reward as tensors, with a row for each rollout."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    results = [result for group in groups for result in group.results]
    names = dict.fromkeys(name for result in results for name in result.terms)
    terms = {name: [result.terms.get(name, math.nan) for result in results] for name in names}
    return ScoredRollouts(
        rewards=torch.tensor([result.reward for result in results], dtype=torch.float64),
        terms={name: torch.tensor(values, dtype=torch.float64) for name, values in terms.items()},
        groups=torch.tensor([i for i, group in enumerate(groups) for _ in group.rollouts]),
        correct=torch.tensor([result.correct for result in results]),
        truncated=torch.tensor([rollout.truncated for rollout in rollouts]),
        actions=pad_sequence([torch.tensor(x.actions) for x in rollouts], batch_first=True),
        loss_mask=padded_loss_mask([rollouts]),
    )


def mean_by_rollout(advantages: Tensor, group: Group) -> Tensor:
    """Return one advantage for each of a scored group's rollouts, averaging any over actions."""
    if advantages.ndim == 1:
        return advantages
    return advantages.sum(-1) / torch.tensor([max(x.chosen_count, 1) for x in group.rollouts])
