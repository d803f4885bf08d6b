"""The comparison's statistics, by seeded simulation of whole sweeps."""

from dataclasses import replace

import numpy as np
import pytest

from lever_grpo.sweeps.comparison.design import Design, looks
from lever_grpo.sweeps.comparison.inference import differences, estimate_mean
from lever_grpo.sweeps.comparison.noise import Noise
from tests.support.simulated_sweeps import MARGIN, POINTS, TYPICAL, SimulatedArm, simulate

QUIET = SimulatedArm(churn=0.02)


def share(condition, trials, *arguments, **keywords):
    """Return the share of simulated sweeps whose differences meet the condition."""
    rng = np.random.default_rng(0)
    return np.mean([condition(simulate(rng, *arguments, **keywords)) for _ in range(trials)])


def claims_a_difference(found):
    return any(difference.interval.is_significant for difference in found)


def compare(scores, base):
    by_seed = [dict(enumerate(table)) for table in (base, scores)]
    return differences(by_seed[0], by_seed[1:], Design(MARGIN, 1), POINTS)[0]


@pytest.mark.parametrize(
    ("arms", "examples", "size"),
    [
        ([SimulatedArm(churn=0.3)] * 2, 300, {"seeds": 3}),
        ([SimulatedArm(0, 2, 0.3)] * 4, 1000, {"seeds": 3}),
        ([SimulatedArm(0, 4, 0.3)] * 2, 1000, {"seeds": 2}),
        ([SimulatedArm(0, 3, 0.3)] * 8, 100, {"seeds": 5}),
        ([SimulatedArm(churn=0.3)] * 2, 12, {"seeds": 2}),
        ([QUIET] * 2, 200, {"seeds": 1}),
        ([QUIET] * 3 + [replace(QUIET, seed_deviation=2)], 1000, {"seeds": 3}),
        ([TYPICAL] * 4, 500, {"max_seeds": 12}),
        ([SimulatedArm(0, 5, 0.3)] * 2, 500, {"max_seeds": 24}),
        ([SimulatedArm(own=0.3)] * 2, 500, {"max_seeds": 12}),
    ],
)
def test_with_no_true_difference_5_percent_of_sweeps_claim_one_at_most(arms, examples, size):
    assert share(claims_a_difference, 1000, arms, examples, **size) <= 0.05


def test_looking_again_without_allowing_for_it_would_claim_more(monkeypatch):
    monkeypatch.setattr(Design, "look_count", 1)
    arms = [SimulatedArm(0, 5, 0.3)] * 2
    assert share(claims_a_difference, 1000, arms, 500, max_seeds=24) > 0.08


@pytest.mark.parametrize(
    ("arms", "examples", "max_seeds"),
    [
        ([SimulatedArm(churn=0), SimulatedArm(MARGIN + 0.01, churn=0)], 160, None),
        ([SimulatedArm(churn=0), SimulatedArm(MARGIN + 0.01, churn=0)], 460, None),
        ([QUIET] * 3 + [SimulatedArm(MARGIN + 0.01, 1, 0.02)], 2000, 12),
        ([TYPICAL, replace(TYPICAL, gain=-MARGIN - 0.01)], 2000, 12),
    ],
)
def test_an_arm_just_outside_the_margin_is_the_same_5_percent_of_the_time_at_most(
    arms, examples, max_seeds
):
    called = share(lambda found: found[-1].answer == "the same", 600, arms, examples, max_seeds)
    assert called <= 0.05


@pytest.mark.parametrize(("margins", "answer"), [(3, "better"), (-3, "worse")])
def test_an_arm_three_margins_away_is_found_90_percent_of_the_time(margins, answer):
    arms = [TYPICAL] * 4 + [replace(TYPICAL, gain=margins * MARGIN)]
    assert share(lambda found: found[-1].answer == answer, 150, arms, 2000, 12) >= 0.9


def test_equal_arms_are_found_to_be_the_same_and_then_get_no_more_seeds():
    def is_early_and_the_same(found):
        return found[0].answer == "the same" and found[0].noise.seeds < 12

    assert share(is_early_and_the_same, 100, [QUIET] * 2, 2000, 12) >= 0.9


@pytest.mark.parametrize(("arms", "churn", "power"), [(2, 0.1, 0.95), (4, 0.1, 0.9), (2, 0.3, 0.7)])
def test_three_seeds_find_a_gain_of_5_points_on_1000_examples(arms, churn, power):
    sweep = [SimulatedArm(churn=churn)] * (arms - 1) + [SimulatedArm(5, churn=churn)]
    assert share(lambda found: found[-1].answer == "better", 200, sweep, 1000) >= power


def test_pooling_adds_power_when_the_arms_are_alike():
    def without_pooling(found):
        return replace(found[-1], pooled_noise=found[-1].noise).answer == "better"

    arms = [SimulatedArm(0, 0.5)] * 5 + [SimulatedArm(5, 0.5)]
    pooled = share(lambda found: found[-1].answer == "better", 200, arms, 1000)
    assert pooled > share(without_pooling, 200, arms, 1000) + 0.1


def test_the_variance_components_are_those_that_were_planted():
    rng = np.random.default_rng(0)
    table = rng.normal(0, 2, (400, 1)) + rng.normal(0, 3, 900) + rng.normal(0, 5, (400, 900))
    noise = Noise.of(table, 100)
    found = noise.seed_variance, noise.example_variance, noise.residual_variance
    assert found == pytest.approx((4, 9, 25), rel=0.15)


@pytest.mark.parametrize(
    ("arm", "examples", "limit"),
    [
        (SimulatedArm(0, 1.5, 0.02), 4000, "seeds"),
        (SimulatedArm(churn=0, own=0.2), 200, "examples"),
    ],
)
def test_an_unresolved_arm_knows_its_limit_and_about_what_would_do(arm, examples, limit):
    rng, limits, resolved = np.random.default_rng(0), [], []
    for _ in range(60):
        [found] = simulate(rng, [arm] * 2, examples)
        if found.answer == "unresolved" and (size := found.size_needed):
            limits.append("seeds" if size[1] == examples else "examples")
            # The size is for a true difference that equals the one seen.
            arms = [arm, replace(arm, gain=found.mean)]
            resolved.append(simulate(rng, arms, size[1], seeds=size[0])[0].answer != "unresolved")
    assert limits.count(limit) > 0.8 * len(limits) > 30
    assert 0.25 < np.mean(resolved) < 0.85


def test_two_seeds_are_not_made_up_for_by_thousands_of_examples():
    """Each seed gains 6 of 40 examples, which are not quite the same ones."""
    base = {seed: np.zeros(40) for seed in range(2)}
    arm = {seed: np.roll(np.arange(40) < 6, seed) * 100.0 for seed in range(2)}
    [found] = differences(base, [arm], Design(1.5, 5), (0, 100))
    seeds, examples = found.size_needed
    assert found.answer == "unresolved"
    assert seeds * examples <= 500


def test_a_difference_of_the_size_that_it_could_see_is_mostly_seen():
    rng, arm = np.random.default_rng(0), SimulatedArm(churn=0.3)
    pairs = [(arm.scores(rng, x, 3), arm.scores(rng, x, 3)) for x in rng.random((200, 300))]
    size = np.mean([compare(*pair).detectable for pair in pairs])
    seen = [compare(scores + size, base).interval.is_significant for scores, base in pairs]
    assert 0.7 < np.mean(seen) < 0.97


def test_identical_arms_are_the_same_only_on_enough_examples_and_seeds():
    scores = QUIET.scores(np.random.default_rng(0), np.linspace(0, 1, 400), 3)
    assert (compare(scores, scores).mean, compare(scores, scores).answer) == (0, "the same")
    assert compare(scores[:, ::4], scores[:, ::4]).answer == "unresolved"
    assert compare(scores[:1], scores[:1]).answer == "unresolved"


def test_intervals_stay_in_the_possible_range_and_have_a_width():
    perfect, hopeless = np.full((2, 3), 100.0), np.zeros((2, 3))
    mean, gain = estimate_mean(perfect, POINTS), compare(perfect, hopeless).interval
    assert 0 <= mean.low < mean.high == 100
    assert -100 <= gain.low < gain.high == 100


def test_the_looks_double_up_to_the_most_seeds():
    assert [looks(n) for n in (3, 5, 12, 13)] == [[3], [3, 5], [3, 6, 12], [3, 6, 12, 13]]
