"""The noise in a table of scores by seed and example, and the error that it gives their mean.

The table is a two-way layout with random effects: one for each seed, one for each example, and a
residual. The seeds' variance rests on very few values, so it gets its own quantile of Student's t
before it is added to the examples' (Banerjee, 1961). Pooling their degrees of freedom, as Welch's
test does, claims up to 9% of false differences with two seeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from scipy import stats

_POOLING_LEVEL = 0.25  # the usual lenient level for a test before pooling (Bancroft, 1944)
# Two arms' gaps share the baseline, so they correlate by a half and their squares by a quarter.
_SHARED_WITH_BASELINE = 0.25


@dataclass(frozen=True)
class Noise:
    """The variance components of a table, and what else the error of its mean depends on."""

    seeds: int
    examples: int
    span: float  # the width of the score's range
    seed_variance: float  # an unbiased estimate, so it can be below 0
    example_variance: float
    residual_variance: float
    pooled_arms: float = 1.0  # the number of independent arms that `seed_variance` is worth

    @classmethod
    def of(cls, table: np.ndarray, span: float) -> Self:
        """Estimate the components of `table`, [seeds, examples], from its mean squares."""
        seeds, examples = table.shape
        by_example = float(table.mean(0).var(ddof=1)) if examples > 1 else 0.0
        if min(seeds, examples) < 2:
            return cls(seeds, examples, span, 0.0, by_example, 0.0)
        residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
        residual = float(np.square(residuals).sum()) / ((seeds - 1) * (examples - 1))
        seed = float(table.mean(1).var(ddof=1)) - residual / examples
        return cls(seeds, examples, span, seed, max(by_example - residual / seeds, 0), residual)

    @property
    def one_example(self) -> float:
        """The most that one example can move the mean, or 0 for a metric without a range."""
        return self.span / self.examples if math.isfinite(self.span) else 0

    @property
    def variance_of_a_seeds_mean(self) -> float:
        """The variance of one seed's mean over these examples."""
        return max(self.seed_variance + self.residual_variance / self.examples, 0)

    @property
    def dispersion(self) -> float:
        """How many times more the seeds' means vary than the residuals alone would make them."""
        return self.variance_of_a_seeds_mean * self.examples / self.residual_variance

    def error(self, tail: float) -> float:
        """Return the error of the mean that is exceeded, on one side, with the chance `tail`."""
        if self.examples < 2:
            return math.inf
        # As if one more example differed each way, so that a handful of changes is never certain.
        of_examples = self.example_variance / self.examples + 2 * self.one_example**2
        of_residuals = self.residual_variance / (self.examples * self.seeds)
        quantile = _student(tail, self.examples - 1)
        least = quantile * math.sqrt(of_examples + of_residuals)  # if the seeds had no effect
        if self.seeds < 2:
            return least
        seed_error = math.sqrt(self.variance_of_a_seeds_mean / self.seeds)
        seed_error *= _student(tail, (self.seeds - 1) * self.pooled_arms)
        return max(least, math.hypot(quantile * math.sqrt(of_examples), seed_error))

    def pooled_with(self, others: Sequence["Noise"]) -> Self:
        """Return this noise with the dispersion that it shares with other arms, if it shares one.

        An arm that changes more outputs is noisier, so the dispersion is pooled and not the
        variance. Nothing is pooled if Bartlett's test finds that the dispersions differ, and an arm
        never gets a smaller one than its own.
        """
        arms: list[Noise] = [self, *(x for x in others if x.residual_variance and x.seeds > 1)]
        if not self.residual_variance or len(arms) == 1:
            return self
        dispersions = np.array([arm.dispersion for arm in arms])
        freedoms = np.array([arm.seeds - 1 for arm in arms])
        if _bartlett_p_value(dispersions, freedoms) < _POOLING_LEVEL:
            return self
        dispersion = max(self.dispersion, float(np.average(dispersions, weights=freedoms)))
        count = float(freedoms.sum()) / (self.seeds - 1)
        return replace(
            self,
            seed_variance=(dispersion - 1) * self.residual_variance / self.examples,
            pooled_arms=count / (1 + (count - 1) * _SHARED_WITH_BASELINE),
        )

    def at(self, seeds: int, examples: int) -> Self:
        """Return the noise to expect of a table of another size."""
        return replace(
            self, seeds=seeds, examples=examples, seed_variance=max(self.seed_variance, 0)
        )


@cache
def _student(tail: float, freedom: float) -> float:
    return float(stats.t.isf(tail, freedom))


def _bartlett_p_value(variances: np.ndarray, freedoms: np.ndarray) -> float:
    """Return the p-value of Bartlett's test. SciPy's takes samples, and these are variances."""
    if not variances.all():
        return 0.0
    total = freedoms.sum()
    statistic = total * np.log(freedoms @ variances / total) - freedoms @ np.log(variances)
    correction = 1 + ((1 / freedoms).sum() - 1 / total) / (3 * (len(variances) - 1))
    return float(stats.chi2.sf(statistic / correction, len(variances) - 1))
