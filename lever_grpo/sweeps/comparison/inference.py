"""An arm's difference from the baseline, and the one of four answers that it gives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np

from lever_grpo.core.estimates import Estimate, Range
from lever_grpo.sweeps.comparison.design import ERROR_RATE, Design
from lever_grpo.sweeps.comparison.noise import Noise

Answer = Literal["better", "worse", "the same", "unresolved"]
ScoresBySeed = Mapping[int, np.ndarray]  # each is [examples]

_POWER = 0.8
_FEASIBLE_SEEDS = 48  # beyond which more examples are tried first
_MANY_SEEDS = (64, 100, 200, 500, 1000)
_FEASIBLE_EXAMPLES = 1_000_000


@dataclass(frozen=True)
class Difference:
    """The mean gap between an arm and the baseline, paired by seed and by example."""

    mean: float
    noise: Noise
    pooled_noise: Noise
    design: Design

    @property
    def interval(self) -> Estimate:
        """The interval that holds together with those of all other arms and looks."""
        return self._around(self.pooled_noise.error(self.design.difference_tail))

    @property
    def equivalence_interval(self) -> Estimate:
        """The interval that has to lie within the margin for the arm to be the same.

        It pools nothing. Its level has no slack, and an arm that is noisier than the others would
        be called the same twice as often as it may.
        """
        tail = self.design.equivalence_tail
        # The rule of three: changes that are this rare may not have shown up in the examples.
        unseen = -math.log(tail) * self.noise.one_example
        return self._around(math.hypot(self.noise.error(tail), unseen))

    @property
    def detectable(self) -> float:
        """The smallest true difference that would be found four times in five."""
        return sum(map(self.pooled_noise.error, (self.design.difference_tail, 1 - _POWER)))

    @property
    def answer(self) -> Answer:
        """The answer. A difference that is clear, but within the margin, counts as the same."""
        if self.noise.seeds < 2:
            return "unresolved"
        bounds = self.equivalence_interval
        if max(-bounds.low, bounds.high) < self.design.margin:
            return "the same"
        if self.interval.is_significant:
            return "better" if self.design.sign * self.mean > 0 else "worse"
        return "unresolved"

    @cached_property
    def size_needed(self) -> tuple[int, int] | None:
        """About how many seeds and examples would resolve the arm, or None if too many.

        It takes the present mean and noise for the true ones. More seeds alone are tried first,
        since a sweep can add those itself, and then the smallest tables with more examples.
        """
        seeds, examples = self.noise.seeds, self.noise.examples
        more_seeds = range(max(seeds + 1, 3), _FEASIBLE_SEEDS + 1)
        steps = range(1, math.ceil(math.log(_FEASIBLE_EXAMPLES / examples, 1.25)))
        more_examples = [math.ceil(examples * 1.25**step) for step in steps]
        sizes = [(count, examples) for count in more_seeds]
        sizes += sorted(product((seeds, *more_seeds), more_examples), key=math.prod)
        sizes += [
            (n, count) for n in _MANY_SEEDS if n > seeds for count in (examples, *more_examples)
        ]
        for size in sizes:
            noises = self.noise.at(*size), self.pooled_noise.at(*size)
            if Difference(self.mean, *noises, self.design).answer != "unresolved":
                return size
        return None

    def _around(self, error: float) -> Estimate:
        span = self.noise.span
        return Estimate(self.mean, self.mean - error, self.mean + error).within((-span, span))


def guarded(answer: Answer, arm_has_lost: bool, baseline_has_lost: bool) -> Answer:
    """Return an answer, unless leaving out lost runs may have brought it about.

    The runs that were not lost flatter their arm. So an arm that lost any can only be found worse,
    and against such a baseline an arm can only be found better.
    """
    is_doubtful = (arm_has_lost and answer != "worse") or (baseline_has_lost and answer != "better")
    return "unresolved" if is_doubtful else answer


def estimate_mean(scores: np.ndarray, possible: Range) -> Estimate:
    """Return the mean of `scores`, [seeds, examples], with its 95% interval."""
    mean = float(scores.mean())
    error = Noise.of(scores, possible[1] - possible[0]).error(ERROR_RATE / 2)
    return Estimate(mean, mean - error, mean + error).within(possible)


def differences(
    baseline: ScoresBySeed, arms: Sequence[ScoresBySeed], design: Design, possible: Range
) -> list[Difference]:
    """Compare each arm with the baseline, on the seeds that the two have in common.

    An arm pools its noise with what the others show on those same seeds. So its answer stands when
    they go on to more seeds.
    """
    span, found = possible[1] - possible[0], []
    gaps = [
        {seed: arm[seed] - baseline[other] for seed, other in paired_seeds(arm, baseline)}
        for arm in arms
    ]
    for own in gaps:
        tables = ([x[seed] for seed in own if seed in x] for x in gaps if x is not own)
        others = [Noise.of(np.array(table), span) for table in tables if table]
        table = np.array([*own.values()])
        noise = Noise.of(table, span)
        found.append(Difference(float(table.mean()), noise, noise.pooled_with(others), design))
    return found


def paired_seeds(arm: Mapping[int, object], base: Mapping[int, object]) -> list[tuple[int, int]]:
    """Pair each seed with itself. With none in common, pair them in order, as good as any way."""
    return [(seed, seed) for seed in arm if seed in base] or [*zip(arm, base, strict=False)]
