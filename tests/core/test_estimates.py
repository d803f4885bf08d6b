"""The intervals of one run, checked by exact sums over the outcomes and by seeded simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lever_grpo.core.estimates import estimate, paired_gain


def gain_of(gained, lost, count, confidence=0.95):
    """Return the gain when this many of `count` answers turn right, and this many wrong."""
    before = {i: float(gained <= i < gained + lost) for i in range(count)}
    return paired_gain({i: float(i < gained) for i in range(count)}, before, confidence)


@pytest.mark.parametrize(
    ("gained", "lost", "is_significant"),
    [(4, 0, False), (5, 0, False), (6, 0, True), (0, 6, True), (7, 1, False), (30, 16, False)],
)
def test_a_few_changed_answers_are_noise(gained, lost, is_significant):
    assert gain_of(gained, lost, 200).is_significant == is_significant


@pytest.mark.parametrize("changed", [1, 4, 6, 9, 17, 30, 60])
def test_with_no_true_difference_at_most_5_percent_of_verdicts_claim_one(changed):
    claims = [n for n in range(changed + 1) if gain_of(n, changed - n, 60).is_significant]
    assert stats.binom.pmf(claims, changed, 0.5).sum() <= 0.05


@pytest.mark.parametrize("count", [8, 60])
def test_an_accuracy_is_covered_at_the_ceiling_and_the_floor(count):
    intervals = [estimate([1.0] * right + [0.0] * (count - right)) for right in range(count + 1)]
    for truth in (0.003, 0.02, 0.5, 0.95, 0.997):
        covering = [right for right, x in enumerate(intervals) if x.low <= truth <= x.high]
        assert stats.binom.pmf(covering, count, truth).sum() >= 0.95


@pytest.mark.parametrize(("start", "end"), [(0.01, 0.99), (0.97, 0.99), (0.5, 0.5)])
def test_a_gain_is_covered(start, end):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        before, after = (dict(enumerate(1.0 * (rng.random(50) < p))) for p in (start, end))
        gain = paired_gain(after, before)
        covered += gain.low <= end - start <= gain.high
    assert covered / 400 >= 0.94


def test_rare_changes_of_a_graded_reward_are_noise():
    rng, claims = np.random.default_rng(0), 0
    for _ in range(400):
        before = rng.random(100)
        after = np.where(rng.random(100) < 0.05, rng.random(100), before)
        claims += paired_gain(dict(enumerate(after)), dict(enumerate(before))).is_significant
    assert claims / 400 <= 0.05


@given(st.lists(st.tuples(*[st.sampled_from([0.0, 1.0, 0.3, -2.0])] * 2), min_size=1, max_size=9))
def test_an_interval_has_a_width_and_stays_in_range(pairs):
    after, before = (dict(enumerate(scores)) for scores in zip(*pairs, strict=True))
    mean, gain = estimate([*after.values()]), paired_gain(after, before)
    assert -2 <= mean.low < mean.high <= 1
    assert -3 <= gain.low < gain.high <= 3


def test_a_gain_of_everything_ends_at_everything():
    gain = gain_of(200, 0, 200)
    assert 0.96 < gain.low < gain.mean == gain.high == 1


def test_the_scores_that_were_seen_do_not_bound_their_mean():
    found = estimate([0.625, 0.875, 0.625, 0.875])
    assert 0 < found.low < 0.625
    assert 0.875 < found.high < 1
