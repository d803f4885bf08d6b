"""On-policy distillation: each token's advantage gains the teacher's log-prob less the policy's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Group
from lever_grpo.runs.context import RunContext
from lever_grpo.training.metrics import Metrics


def distilled(
    context: RunContext, groups: Sequence[Group], advantages: Sequence[Tensor]
) -> tuple[list[Tensor], Metrics]:
    """Return each group's advantages as [rollouts, actions], and the reverse KL for a token."""
    teacher = context.task.teacher
    assert teacher
    assert isinstance(context.config, LanguageConfig)
    settings = context.config.teacher

    def score(share: Sequence[Group]) -> list[list[list[float]]]:
        examples = [group.example for group in share for _ in group.rollouts]
        rows = iter(teacher.advantages(examples, [x for group in share for x in group.rollouts]))
        return [[next(rows) for _ in group.rollouts] for group in share]

    gaps = [torch.tensor(row) for group in context.split_sampling(score, groups) for row in group]
    if not gaps:
        return list(advantages), {}
    by_action = pad_sequence(gaps, batch_first=True)  # [the step's rollouts, actions]
    of_rewards = torch.column_stack([torch.cat([*advantages])])
    combined = settings.weight * by_action + settings.reward_weight * of_rewards
    chosen = sum(rollout.chosen_count for group in groups for rollout in group.rollouts)
    sizes = [len(group.rollouts) for group in groups]
    return list(combined.split(sizes)), {"teacher/kl": -float(by_action.sum()) / chosen}
