import math

import pytest
import torch

from lever_grpo.algorithm import adapt_beta, entropy, exact_kl, token_kl


def test_token_kl_is_deepseekmaths_estimator():
    kl = token_kl(torch.tensor([0.25, 0.5, 0.5]).log(), torch.tensor([0.5, 0.25, 0.5]).log())
    assert kl.tolist() == pytest.approx([1 - math.log(2), math.log(2) - 0.5, 0])


def test_token_kl_neither_overflows_nor_lets_go():
    log_prob = torch.tensor(-500.0, requires_grad=True)
    kl = token_kl(log_prob, torch.tensor(0.0))
    kl.backward()
    assert kl.isfinite()
    assert -math.inf < log_prob.grad < 0


def test_exact_kl_and_entropy_skip_masked_choices():
    logits = torch.tensor([0.0, 0.0, 3.0], requires_grad=True)
    log_probs = logits.masked_fill(torch.tensor([False, False, True]), -math.inf).log_softmax(-1)
    kl, spread = exact_kl(log_probs, torch.tensor([0.8, 0.2, 0]).log()), entropy(log_probs)
    (kl + spread).backward()
    assert (kl.item(), spread.item()) == pytest.approx((math.log(1.25), math.log(2)))
    assert logits.grad.tolist() == pytest.approx([-math.log(2) / 2, math.log(2) / 2, 0])


@pytest.mark.parametrize(
    ("beta", "kl", "expected"),
    [(0.1, 0.1, 0.1), (0.1, 99, 0.11), (0.1, 0, 0.09), (0.2, 99, 0.2), (0.01, 0, 0.01)],
)
def test_beta_moves_gently_and_within_bounds(beta, kl, expected):
    assert adapt_beta(beta, kl, target=0.1, rate=0.1, bounds=(0.01, 0.2)) == pytest.approx(expected)
