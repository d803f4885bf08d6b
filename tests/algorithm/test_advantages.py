import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lever_grpo.algorithm import advantages, centered, is_live, rank, rloo, zscore

ESTIMATORS = [zscore, rank, centered, rloo]
groups = st.lists(st.integers(-20, 20).map(lambda n: n / 10), min_size=2, max_size=12)


@pytest.mark.parametrize(
    ("estimator", "rewards", "expected"),
    [
        (zscore, [2, 0, 0, 0], [1.5, -0.5, -0.5, -0.5]),
        (rank, [2, 0, 0, 0], [1, -1 / 3, -1 / 3, -1 / 3]),
        (centered, [2, 0, 0, 0], [1.5, -0.5, -0.5, -0.5]),
        (rloo, [2, 0, 0, 0], [2, -2 / 3, -2 / 3, -2 / 3]),
        (zscore, [-1, -3, None], [0.7071, -0.7071, 0]),
        (zscore, [-1, math.nan, -3], [0.7071, 0, -0.7071]),
        (zscore, [0.1, 0, 0, 0], [0.75, -0.25, -0.25, -0.25]),
        (partial(rank, ties="position"), [2, 0, 0, 0], [1, 1 / 3, -1 / 3, -1]),
        (partial(rank, ties="position"), [0, 0, 0], [1, 0, -1]),
    ],
)
def test_worked_values(estimator, rewards, expected):
    assert advantages(rewards, estimator).tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    "rewards", [torch.full((8,), 0.2), [3.0], [1.0, None], [None, None], [], [0.3, 0.1 + 0.2]]
)
def test_a_group_with_nothing_to_compare_gives_exactly_zero(estimator, rewards):
    assert advantages(rewards, estimator).tolist() == [0] * len(rewards)
    assert not is_live(rewards)


def test_liveness_is_relative_to_the_size_of_the_rewards():
    assert is_live([0, 1e-5])
    assert not is_live([1000, 1000 + 1e-5])


def test_the_clamp_comes_before_the_scale():
    assert advantages([100, 0], centered).tolist() == [5, -5]
    assert advantages([100, 0], centered, scale=2).tolist() == [10, -10]


@given(st.lists(st.sampled_from([0.0, 1.0]), min_size=2, max_size=12))
def test_rank_and_rloo_coincide_on_zeros_and_ones(rewards):
    torch.testing.assert_close(advantages(rewards, rank), advantages(rewards, rloo))


@pytest.mark.parametrize("estimator", ESTIMATORS)
@given(rewards=groups)
def test_advantages_sum_to_zero_keep_the_order_and_ignore_a_shift(estimator, rewards):
    values = advantages(rewards, estimator)
    assert float(values.sum()) == pytest.approx(0, abs=1e-5)
    assert (values[torch.tensor(rewards).argsort()].diff() >= -1e-6).all()
    torch.testing.assert_close(advantages([r + 7 for r in rewards], estimator), values)


def test_the_algorithm_imports_torch_alone():
    heavy = ["hydra", "pydantic", "pytorch_lightning", "transformers"]
    check = f"import sys, lever_grpo.algorithm; assert not set({heavy}) & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
