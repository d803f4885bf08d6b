"""Arms that are said to be one really train alike, and the others are told apart."""

import pytest
import torch

from lever_grpo.sweeps.equivalence import effective_settings
from tests.support.commands import composed

ON_POLICY = ["clip=none", "clip=gspo", "loss=cispo", "loss=sapo", "grpo.ratio=sequence"]


def are_one(shared, first, second):
    configs = (composed(*shared.split(), *own.split()) for own in (first, second))
    return effective_settings(next(configs)) == effective_settings(next(configs))


@pytest.mark.parametrize("arm", ON_POLICY)
def test_what_acts_on_the_ratio_needs_a_second_update(arm):
    assert are_one("experiment=math", "", arm)
    assert not are_one("experiment=math grpo.updates_per_rollout=2", "", arm)
    assert not are_one("experiment=selector", "", arm)


@pytest.mark.parametrize(
    ("shared", "first", "second", "expected"),
    [
        ("", "kl=none", "kl.beta=0", True),
        ("", "kl=none", "kl.beta=0.01", False),
        ("grpo.epochs=0", "advantage=rank", "grpo.lr=1e-3", True),
        ("", "", "grpo.reduction=constant", True),
        ("", "", "grpo.reduction=sequence_sum", False),
        ("experiment=math", "", "grpo.reduction=constant", False),
        ("experiment=math", "", "loss=cispo loss.max_ratio=0.5", False),
        ("experiment=math loss.name=mine.py:loss", "", "clip=none", False),
        ("grpo.mode=online", "", "grpo.ratio=sequence", False),
        ("", "", "checkpoint.every_seconds=5", False),  # which may be what is being timed
    ],
)
def test_other_settings(shared, first, second, expected):
    assert are_one(shared, first, second) == expected


@pytest.mark.slow
def test_on_policy_those_arms_do_take_the_same_steps(train, chat_task):
    base = train(*chat_task, "kl=none")
    assert any(base.curve("grad_norm"))
    for arm in (*ON_POLICY, "kl.beta=0"):
        other = train(*chat_task, "kl=fixed" if "beta" in arm else "kl=none", arm)
        assert other.curve("grad_norm") == pytest.approx(base.curve("grad_norm"), rel=1e-3), arm


@pytest.mark.slow
def test_a_selectors_reductions_do_take_the_same_steps(train, text_task):
    quick = (*text_task, "rce.epochs=0", "grpo.epochs=1")
    first, *others = (
        train(*quick, f"grpo.reduction={name}").last_weights()
        for name in ("sequence_mean", "token_mean", "constant")
    )
    for weights in others:
        torch.testing.assert_close(weights, first)
