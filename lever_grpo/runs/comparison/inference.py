"""Means over seeds and examples together, and how far they can be trusted.

Resampling the seeds gives the mean one variance, and resampling the examples another. Both have a
closed form, and they add. A percentile bootstrap would stop there, and with three seeds its
interval would be far too narrow, so Student's t allows for how little the seeds' variance rests on.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from lever_grpo.core.estimates import Estimate

_POWER = 0.8
# Few seeds often understate their variance. The degrees of freedom are taken as if they had.
_UNDERSTATED = 3.0


@dataclass(frozen=True)
class Difference(Estimate):
    detectable: float  # the smallest true one that would be found four times in five


def mean_of(scores: np.ndarray) -> Estimate:
    """`scores` is [seeds, examples]."""
    return difference(scores, np.zeros_like(scores), comparisons=1)


def difference(scores: np.ndarray, baseline: np.ndarray, comparisons: int) -> Difference:
    """Paired by seed and by example. The intervals of all `comparisons` hold together at 95%."""
    gaps = scores - baseline
    error, freedom = _standard_error(gaps, np.abs(gaps if gaps.any() else scores).max() or 1)
    margin = error * stats.t.ppf(1 - 0.025 / comparisons, freedom)
    mean, detectable = float(gaps.mean()), margin + error * stats.t.ppf(_POWER, freedom)
    return Difference(mean, float(mean - margin), float(mean + margin), float(detectable))


def _standard_error(values: np.ndarray, spread: float) -> tuple[float, float]:
    """And its degrees of freedom, by Satterthwaite's formula."""
    seeds, examples = values.shape
    if examples < 2:
        return math.inf, 1
    # As if one more example differed, so that a handful of differences is never taken for certain.
    unseen = (spread / examples) ** 2
    of_examples = values.mean(0).var(ddof=1) / examples + unseen
    of_seeds = values.mean(1).var(ddof=1) / seeds if seeds > 1 else 0
    feared = _UNDERSTATED * of_seeds
    shares = feared**2 / max(seeds - 1, 1) + of_examples**2 / (examples - 1)
    return math.sqrt(of_seeds + of_examples), (feared + of_examples) ** 2 / shares
