import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lever_grpo.algorithm import clipped_surrogate, grpo_loss, probability_ratio, row_weights

REDUCTIONS = {"sequence_mean": 0, "token_mean": 0.5, "constant": 0.25, "sequence_sum": 1}
LENGTHS = torch.tensor([1, 3])
MASK = torch.arange(3) < LENGTHS[:, None]


def loss_at_ratio_one(advantages, reduction="sequence_mean", **terms):
    log_probs, weights = torch.zeros(2, 3), row_weights(LENGTHS, reduction, limit=4)
    return grpo_loss(log_probs, log_probs, MASK, torch.tensor(advantages), weights, **terms)


@pytest.mark.parametrize(("reduction", "expected"), REDUCTIONS.items())
def test_worked_reductions(reduction, expected):
    assert float(loss_at_ratio_one([1.0, -1.0], reduction).total) == pytest.approx(expected)


def test_kl_adds_to_the_loss_and_entropy_takes_from_it():
    twos = torch.full((2, 3), 2.0)
    loss = loss_at_ratio_one([0.0, 0.0], kl=twos, beta=0.5, entropy=twos, entropy_coef=0.1)
    assert (float(loss.total), float(loss.policy)) == pytest.approx((0.8, 0))


@pytest.mark.parametrize(
    ("ratio", "advantage", "clip", "expected", "slope"),
    [
        (1.25, 1, (0.2, 0.2), -1.2, 0),
        (1.25, 1, (0.2, 0.28), -1.25, -1),
        (1.5, 1, (0.2, 0.28), -1.28, 0),
        (1.5, 1, None, -1.5, -1),
        (1.5, -1, (0.2, 0.2), 1.5, 1),
        (0.5, -1, (0.2, 0.2), 0.8, 0),
        (0.5, 1, (0.2, 0.2), -0.5, -1),
        (1.0, 1, (0.0, 0.0), -1.0, -1),
    ],
)
def test_the_clip_removes_the_gradient_only_past_a_gain(ratio, advantage, clip, expected, slope):
    ratio = torch.tensor([[ratio]], requires_grad=True)
    loss, clipped = clipped_surrogate(ratio, torch.tensor([advantage]), clip)
    loss.backward()
    assert (loss.item(), ratio.grad.item()) == pytest.approx((expected, slope))
    assert clipped.item() == (slope == 0)


@pytest.mark.parametrize(
    ("level", "expected"),
    [("token", [2, 8]), ("sequence_mean", [4, 4]), ("sequence_sum", [16, 16])],
)
def test_ratio_levels_ignore_padding(level, expected):
    new, mask = torch.tensor([[2, 8, math.nan]]).log(), torch.tensor([[True, True, False]])
    ratio = probability_ratio(new, torch.zeros(1, 3), mask, level)
    assert ratio[0, :2].tolist() == pytest.approx(expected)


@given(
    st.lists(st.integers(0, 5), min_size=2, max_size=8),
    st.integers(1, 4),
    st.sampled_from(list(REDUCTIONS)),
)
def test_the_gradient_is_the_same_however_rows_are_split(lengths, size, reduction):
    torch.manual_seed(0)
    lengths, rows = torch.tensor(lengths), torch.arange(len(lengths))
    new = torch.randn(len(rows), 5, requires_grad=True)
    old, advantages = new.detach() + 0.3 * torch.randn(len(rows), 5), torch.randn(len(rows))
    mask, weights = torch.arange(5) < lengths[:, None], row_weights(lengths, reduction, 5)

    def gradient(parts):
        losses = [grpo_loss(new[p], old[p], mask[p], advantages[p], weights[p]) for p in parts]
        return torch.autograd.grad(sum(loss.total for loss in losses), new)[0]

    torch.testing.assert_close(gradient(rows.split(size)), gradient([rows]))
    assert not gradient([rows])[~mask].any()


def test_a_row_of_length_zero_is_not_in_the_denominator():
    assert row_weights(torch.tensor([2, 0]), "sequence_mean").tolist() == [0.5, 0]
    assert row_weights(torch.tensor([0, 0]), "token_mean").tolist() == [0, 0]
