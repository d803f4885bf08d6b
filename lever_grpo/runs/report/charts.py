"""The geometry of the pages' charts. The templates draw them as SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """From values to 0..1, with round ticks at both ends."""

    ticks: list[float]

    @classmethod
    def around(cls, values: Iterable[float], whole: bool = False) -> "Axis":
        finite = [one for one in values if math.isfinite(one)] or [0.0]
        low, high = min(finite), max(finite)
        if high - low <= 1e-9 * abs(high):
            low, high = min(low, 0), max(high, 0) or (0 if low else 1)
        unit = 10 ** math.floor(math.log10((high - low) / 4))
        step = next(n * unit for n in (1, 2, 5, 10) if 4 * n * unit >= high - low)
        step = max(step, 1) if whole else step
        ends = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([n * step for n in range(ends[0], ends[1] + 1)])

    def __call__(self, value: float) -> float:
        return min(max((value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 0), 1)


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[Point]]
    x: Axis
    y: Axis


def chart(
    title: str, lines: Mapping[str, Sequence[tuple[float, float | None]]], most: int = 120
) -> Chart | None:
    """None if there is nothing to draw. A long line is averaged down to `most` points."""
    known = {name: [(x, y) for x, y in own if y is not None] for name, own in lines.items()}
    thinned = {name: _thinned(own, most) if own else [] for name, own in known.items()}
    if not any(thinned.values()):
        return None
    xs, ys = zip(*(point for own in thinned.values() for point in own), strict=True)
    return Chart(title, thinned, Axis.around([0, *xs], whole=True), Axis.around(ys))


def _thinned(points: list[Point], most: int) -> list[Point]:
    parts = np.array_split(np.array(points), min(len(points), most))
    return [(float(x), float(y)) for x, y in (part.mean(0) for part in parts)]
