"""The error rates and the power of grids and of tuning, by seeded simulation."""

import numpy as np
import pytest

from tests.support.simulated_sweeps import like_maths, simulate_grid, simulate_tuned

pytestmark = pytest.mark.slow


def grids(trials, first, second, seed_deviation, examples):
    """Simulate 2 x 2 grids whose factors add these points, with up to 24 seeds."""
    rng = np.random.default_rng(0)
    cells = {
        (str(a), str(b)): like_maths(a * first + b * second, seed_deviation)
        for a in (0, 1)
        for b in (0, 1)
    }
    return [simulate_grid(rng, cells, examples, 24) for _ in range(trials)]


@pytest.mark.parametrize("seed_deviation", [3, 9])
def test_a_factor_or_an_interaction_without_effect_is_claimed_5_percent_of_the_time_at_most(
    seed_deviation,
):
    found = grids(400, 0, -6, seed_deviation, 200)
    assert np.mean([effects[0].answer in ("better", "worse") for effects, _ in found]) <= 0.05
    assert np.mean([bool(interactions) for _, interactions in found]) <= 0.05


def test_an_effect_of_3_points_is_found_80_percent_of_the_time_within_24_seeds():
    assert (
        np.mean([effects[1].answer == "better" for effects, _ in grids(200, 0, 3, 3, 1000)]) >= 0.8
    )


@pytest.mark.parametrize("seeds", [3, 24])
@pytest.mark.parametrize("gains", [(0, 0, 0), (0, -20, -20)], ids=["alike", "one good rate"])
def test_tuning_claims_no_difference_between_equal_arms(seeds, gains):
    rng = np.random.default_rng(0)
    candidates = [[like_maths(gain, 6) for gain in gains], [like_maths(0, 6)] * 3]
    found = [simulate_tuned(rng, candidates, 200, seeds) for _ in range(500)]
    assert np.mean([difference.answer in ("better", "worse") for difference in found]) <= 0.05
