"""The group-sequential design of a sweep: when it looks at its results, and at what level.

Every look is another chance to be wrong, so the error rate is split evenly over the looks that
are planned (Bonferroni). That is valid however the looks depend on each other, which matters here
since they share their examples.
"""

from dataclasses import dataclass

ERROR_RATE = 0.05
_FIRST_LOOK = 3  # seeds


def looks(max_seeds: int) -> list[int]:
    """Return the numbers of seeds at which a sweep looks: 3, 6, 12 and so on, then `max_seeds`."""
    doublings = (_FIRST_LOOK * 2**n for n in range(max_seeds.bit_length()))
    return [*(seeds for seeds in doublings if seeds < max_seeds), max_seeds]


@dataclass(frozen=True)
class Design:
    """What a comparison has to allow for, and the difference that is too small to matter."""

    margin: float  # in the metric's own unit
    comparisons: int  # of an arm with the baseline
    max_seeds: int | None = None  # None is a single look
    sign: int = 1  # -1 if less of the metric is better
    candidates: int = 1  # that tuning chose each arm among; the luckiest seeds may have won

    @property
    def look_count(self) -> int:
        """The number of looks that are planned."""
        return len(looks(self.max_seeds)) if self.max_seeds else 1

    @property
    def difference_tail(self) -> float:
        """The chance allowed to each tail of an interval, so that those of all arms hold."""
        return ERROR_RATE / (2 * max(self.comparisons, 1) * self.look_count * self.candidates)

    @property
    def equivalence_tail(self) -> float:
        """The level of the two one-sided tests that find an arm within the margin."""
        return ERROR_RATE / self.look_count
