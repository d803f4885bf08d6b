"""CISPO, SAPO, the batch z-score and the overlong penalty, against their papers' formulas."""

import pytest
import torch

from lever_grpo.algorithm import (
    LossInputs,
    batch_zscore,
    cispo_loss,
    overlong_penalty,
    ppo_loss,
    sapo_loss,
)
from lever_grpo.core.rollouts import Example, Group, RewardResult, Rollout
from lever_grpo.training.advantages import scored_rollouts

RATIOS = torch.tensor([[0.1, 0.9, 1.0, 1.5, 8.0]] * 2)
ADVANTAGES = torch.tensor([[2.0], [-1.0]]).expand(2, 5)


def slopes(loss, **settings):
    """Return how hard each action's log-prob is pushed up."""
    old, mask = torch.full((2, 5), -3.0), torch.ones(2, 5, dtype=torch.bool)
    new = (old + RATIOS.log()).requires_grad_()
    inputs = LossInputs(new, old, None, None, old, None, 0.0, ADVANTAGES, mask, torch.ones(2))
    return -torch.autograd.grad(loss(inputs, **settings).total, new)[0]


def test_cispo_caps_a_tokens_weight_where_ppo_drops_the_token():
    torch.testing.assert_close(slopes(cispo_loss, max_ratio=2), RATIOS.clamp(max=2) * ADVANTAGES)
    assert (slopes(ppo_loss) == 0).sum() == 3


def test_sapo_weights_the_plain_gradient_by_its_bell():
    temperatures = torch.tensor([[1.0], [1.05]])
    bell = torch.cosh(temperatures * (RATIOS - 1) / 2) ** -2
    torch.testing.assert_close(slopes(sapo_loss), bell * RATIOS * ADVANTAGES)


def test_the_batch_zscore_centres_by_group_and_scales_by_step():
    groups = [
        Group(Example(id=0), [Rollout((1,))] * len(rewards), list(map(RewardResult, rewards)))
        for rewards in ([4.0, 0.0], [], [2.0, 2.0, 2.0], [2.0])
    ]
    spread = (8 / 5) ** 0.5
    expected = [2 / spread, -2 / spread, 0, 0, 0, 0]
    assert batch_zscore(scored_rollouts(groups)).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("length", "penalty"), [(1, 0), (80, 0), (90, -0.5), (100, -1), (120, -1)])
def test_the_overlong_penalty_falls_over_its_buffer(length, penalty):
    assert overlong_penalty(length, 100, 20) == penalty
