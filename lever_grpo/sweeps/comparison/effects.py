"""The effects of a grid's factors, and their interactions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np

from lever_grpo.core.estimates import Range
from lever_grpo.sweeps.comparison.design import Design
from lever_grpo.sweeps.comparison.inference import (
    Difference,
    ScoresBySeed,
    differences,
    guarded,
)

Cell = tuple[str, ...]  # a level of each factor


@dataclass(frozen=True)
class Effect:
    """What a factor's level changes from its first one, as a mean over the other factors."""

    factor: str
    level: str
    reference: str
    difference: Difference
    answer: str


@dataclass(frozen=True)
class Interaction:
    """How much more one effect is at another factor's level than at its first."""

    effect: Effect
    at: Effect
    difference: Difference


class Grid:
    """Arms that hold every combination of their factors' levels. The first is the baseline.

    Effects rest on the seeds that all arms have. `lost` are the cells that have lost a run.
    """

    def __init__(
        self,
        factors: Sequence[str],
        scores: Mapping[Cell, ScoresBySeed],
        design: Design,
        possible: Range,
        lost: Sequence[Cell] = (),
    ) -> None:
        self.factors, self.scores, self.possible, self.lost = factors, scores, possible, lost
        self.levels = [list(dict.fromkeys(levels)) for levels in zip(*scores, strict=True)]
        self.seeds = [
            x for x in next(iter(scores.values())) if all(x in y for y in scores.values())
        ]
        self.design = replace(design, comparisons=sum(len(levels) - 1 for levels in self.levels))

    @property
    def is_complete(self) -> bool:
        """Whether every combination of levels has run, on at least one common seed."""
        return bool(self.seeds) and len(self.scores) == math.prod(map(len, self.levels))

    def effects(self) -> list[Effect]:
        """Return the effect of each level but the first. Their intervals hold together."""
        effects = []
        for index, (first, *others) in enumerate(self.levels):
            means = [self._mean({index: level}) for level in (first, *others)]
            found = differences(means[0], means[1:], self.design, self.possible)
            lossy = {cell[index] for cell in self.lost}
            for level, difference in zip(others, found, strict=True):
                answer = guarded(difference.answer, level in lossy, first in lossy)
                effects.append(Effect(self.factors[index], level, first, difference, answer))
        return effects

    def interactions(self, effects: Sequence[Effect]) -> list[Interaction]:
        """Return the interactions of two of these effects that are more than noise."""
        pairs = [(a, b) for a, b in combinations(effects, 2) if a.factor != b.factor]
        design = replace(self.design, comparisons=len(pairs))
        span = self.possible[1] - self.possible[0]
        found = []
        for effect, at in pairs if len(self.seeds) > 1 and not self.lost else ():
            at_first, at_level = (
                self._gaps(effect, at.factor, x) for x in (at.reference, at.level)
            )
            [difference] = differences(at_first, [at_level], design, (-span, span))
            if difference.interval.is_significant:
                found.append(Interaction(effect, at, difference))
        return found

    def _gaps(self, effect: Effect, factor: str, level: str) -> ScoresBySeed:
        """Return an effect's gap on each example, among the cells with this level of a factor."""
        own, other = self.factors.index(effect.factor), self.factors.index(factor)
        high, low = (self._mean({own: x, other: level}) for x in (effect.level, effect.reference))
        return {seed: high[seed] - low[seed] for seed in self.seeds}

    def _mean(self, fixed: Mapping[int, str]) -> ScoresBySeed:
        """Return the mean scores of the cells that have these levels, by their factor's index."""
        choices = ([fixed[i]] if i in fixed else levels for i, levels in enumerate(self.levels))
        tables = [self.scores[cell] for cell in product(*choices)]
        return {seed: np.mean([table[seed] for table in tables], axis=0) for seed in self.seeds}
