"""Sweeps on simulated scores, which go through the real looks and answers."""

from dataclasses import dataclass

import numpy as np

from lever_grpo.sweeps.comparison.design import Design, looks
from lever_grpo.sweeps.comparison.effects import Grid
from lever_grpo.sweeps.comparison.inference import differences

POINTS, MARGIN, ACCURACY = (0, 100), 1.5, 0.75


@dataclass(frozen=True)
class SimulatedArm:
    """An arm's true gain and noise. Gains and deviations are in points."""

    gain: float = 0.0
    seed_deviation: float = 0.0
    churn: float = 0.1  # the share of the examples whose difficulty each run draws afresh
    own: float = 0.0  # the share whose difficulty is the arm's own, at every seed

    def scores(self, rng, difficulty, seeds):
        """Return scores of 0 or 100, [seeds, examples]."""
        own = np.where(
            rng.random(len(difficulty)) < self.own, rng.random(len(difficulty)), difficulty
        )
        draws = rng.random((seeds, len(own)))
        draws = np.where(draws < self.churn, draws / (self.churn or 1), own)
        shifts = self.gain + self.seed_deviation * rng.normal(size=(seeds, 1))
        return 100.0 * (draws < ACCURACY + shifts / 100)


# The noise at which the power is tested: a seed moves the score by 1 point, and two
# runs disagree on 16% of the examples. The noisiest selector ablation has 0.6 and 13%.
TYPICAL = SimulatedArm(seed_deviation=1.0, churn=0.2, own=0.05)


def simulate(rng, arms, examples, max_seeds=None, seeds=3):
    """Return the last difference of each arm from the first, as a sweep would end with it."""
    sizes, difficulty = looks(max_seeds) if max_seeds else [seeds], rng.random(examples)
    tables = [arm.scores(rng, difficulty, sizes[-1]) for arm in arms]
    design, used = Design(MARGIN, len(arms) - 1, max_seeds), [0] * len(arms)
    going_on = range(1, len(arms))
    for size in sizes:
        used = [size if arm == 0 or arm in going_on else count for arm, count in enumerate(used)]
        base, *others = (dict(enumerate(x[:count])) for x, count in zip(tables, used, strict=True))
        found = differences(base, others, design, POINTS)
        going_on = [arm for arm, x in enumerate(found, 1) if x.answer == "unresolved"]
        if not going_on:
            break
    return found


def simulate_grid(rng, cells, examples, max_seeds):
    """Return the last effects of a grid of two factors, whose arms `cells` has by their levels."""
    difficulty = rng.random(examples)
    tables = {cell: arm.scores(rng, difficulty, max_seeds) for cell, arm in cells.items()}
    for size in looks(max_seeds):
        scores = {cell: dict(enumerate(table[:size])) for cell, table in tables.items()}
        grid = Grid(["first", "second"], scores, Design(MARGIN, 0, max_seeds), POINTS)
        effects = grid.effects()
        if all(effect.answer != "unresolved" for effect in effects):
            break
    return effects, grid.interactions(effects)


def simulate_tuned(rng, candidates, examples, seeds):
    """Return the second arm's difference from the first, each at its best candidate.

    A run's luck shows on its validation rows as it does on its test rows.
    """
    difficulty = rng.random(2 * examples)
    tables = [[arm.scores(rng, difficulty, seeds) for arm in each] for each in candidates]
    best = (max(each, key=lambda table: table[:, examples:].mean()) for each in tables)
    base, arm = (dict(enumerate(table[:, :examples])) for table in best)
    design = Design(MARGIN, 1, candidates=max(map(len, candidates)))
    return differences(base, [arm], design, POINTS)[0]


def like_maths(gain=0.0, seed_deviation=3.0):
    """Return an arm with the noise of `experiment=math`, whose seeds differ by 3 to 9 points."""
    return SimulatedArm(gain, seed_deviation, churn=0.3, own=0.05)
