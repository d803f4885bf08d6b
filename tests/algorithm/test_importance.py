"""The importance correction for the sampler's log-probs."""

import pytest
import torch

from lever_grpo.algorithm import grpo_loss, importance_weights
from lever_grpo.training.metrics import importance_metrics, with_effective_sample_size

RATIOS = torch.tensor([[0.5, 3.0, 1.0], [1.5, 1.5, 9.0]])
MASK = torch.tensor([[True, True, True], [True, True, False]])


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [0.5, 2, 1, 1.5, 1.5]),
        ("token_mask", [0.5, 0, 1, 1.5, 1.5]),
        ("sequence_truncate", [1.5, 1.5, 1.5, 2, 2]),
        ("sequence_mask", [1.5, 1.5, 1.5, 0, 0]),
    ],
)
def test_each_mode_by_hand(mode, expected):
    found = importance_weights(RATIOS.log() - 5, torch.full((2, 3), -5.0), MASK, mode)
    assert found.weights[MASK].tolist() == pytest.approx(expected, rel=1e-5)
    assert found.is_over_limit.sum() == (1 if mode.startswith("token") else 2)


def test_the_logged_values_by_hand():
    found = importance_weights(RATIOS.log(), torch.zeros(2, 3), MASK)
    metrics = {name: float(value) for name, value in importance_metrics(found, MASK, 5).items()}
    expected = {"mean": 1.3, "truncated": 0.2, "ess": 6.5**2 / (5 * 9.75)}
    assert with_effective_sample_size(metrics) == pytest.approx(
        {f"importance/{name}": value for name, value in expected.items()}
    )


def test_the_expected_gradient_is_the_one_on_policy():
    logits, advantages = (
        torch.tensor([0.3, -0.2, 0.1], requires_grad=True),
        torch.tensor([1, -2, 0.5]),
    )
    log_probs, sampler = logits.log_softmax(0)[:, None], torch.tensor([[0.25], [0.45], [0.3]])
    old, mask = log_probs.detach(), torch.ones(3, 1, dtype=torch.bool)
    weights = importance_weights(old, sampler.log(), mask).weights
    # Each row is one action, and counts as often as the sampler would take it.
    loss = grpo_loss(log_probs, old, mask, advantages, sampler[:, 0], importance_weights=weights)
    [gradient] = torch.autograd.grad(loss.total, logits)
    [exact] = torch.autograd.grad(-(logits.softmax(0) * advantages).sum(), logits)
    torch.testing.assert_close(gradient, exact)
