"""What a comparison is asked for, beside the settings of its sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lever_grpo.core.directions import Direction
from lever_grpo.sweeps.comparison.runs import Axis


@dataclass(frozen=True)
class Options:
    """The options of `compare` that a sweep has no setting for."""

    set_name: str | None = None
    task: str | None = None
    mode: Direction | None = None  # None follows the metric's name
    at: Axis | None = None  # judge the runs where they have spent the same of this
    against: str | None = None  # a second metric, to plot against the first
    renamed: Mapping[str, str] = field(default_factory=dict)
    order: Sequence[str] = ()
