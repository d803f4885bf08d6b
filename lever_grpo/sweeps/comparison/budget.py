"""Judging runs where they have spent the same number of samples, tokens, steps or seconds."""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lever_grpo.errors import UserError
from lever_grpo.runs.folder import validation_name
from lever_grpo.sweeps.comparison.runs import Axis, Run


class Point(NamedTuple):
    """A stage's or a validation's scores, and their weight in an interpolation."""

    entry: str  # the name of its predictions
    weight: float = 1.0
    metrics: Mapping[str, float] | None = None  # of a validation


def equal_budget(runs: Sequence[Run], axis: Axis, split: str | None) -> float:
    """Return the most that every run has spent by a validation."""
    if split == "test":
        raise UserError("Only validation rows are scored along the way. Leave out the split.")
    for run in runs:
        if len(run.validations) < 2:
            raise UserError(f"{run.path} has no steps of GRPO, so it can't be judged at {axis}.")
    return min(run.spent(axis)[run.validations[-1]["step"]] for run in runs)


def points_at(run: Run, axis: Axis, budget: float) -> list[Point]:
    """Return the validation at a budget, or the two around it, between which it is a line."""
    spent, validations = run.spent(axis), run.validations
    costs = [spent[validation["step"]] for validation in validations]
    after = max(bisect.bisect_left(costs, budget), 1)
    share = (budget - costs[after - 1]) / (costs[after] - costs[after - 1])
    names = [run.entries[-2], *(validation_name(x["step"]) for x in validations[1:])]
    weights = {after - 1: 1 - share, after: share}
    return [Point(names[i], weight, validations[i]) for i, weight in weights.items() if weight]
