"""Which way a metric is better."""

import re
from collections.abc import Sequence
from typing import Literal

from lever_grpo.core.rollouts import reward_name

Direction = Literal["max", "min", "zero"]

# Each matches the end of a built-in metric's name, after any task's or set's prefix.
_HIGHER = r"\w*reward|accuracy|probability|\w+@\d+|[gc]IoU\w*|in_confusion|examples|terms/.+"
_LOWER = "truncated|unscored|unparsed|failed_calls|cut_observations|in_object"


def direction_of(
    metric: str, functions: Sequence[str] = (), weights: Sequence[float] | None = None
) -> Direction | None:
    """Return a metric's direction, if it is known. A reward term's follows its weight's sign."""
    if re.fullmatch("bbq/.*/bias", metric):
        return "zero"
    if re.fullmatch(f"(.*/)?({_HIGHER})", metric):
        pairs = zip(functions, weights or (), strict=False)
        penalties = tuple(f"terms/{reward_name(source)}" for source, weight in pairs if weight < 0)
        return "min" if metric.endswith(penalties) else "max"
    return "min" if re.fullmatch(f"(.*/)?({_LOWER})", metric) else None


def merit(value: float, direction: Direction) -> float:
    """Return a metric's value in a form of which more is better."""
    return {"max": value, "min": -value, "zero": -abs(value)}[direction]
