"""The geometry of the pages' charts. The templates draw them as SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """A linear chart axis whose ends are its first and last ticks."""

    ticks: list[float]

    @classmethod
    def around(cls, values: Iterable[float], integer_ticks: bool = False) -> "Axis":
        """Return an axis with a few round ticks that covers all the finite `values`."""
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        if high - low <= 1e-9 * abs(high):
            low, high = min(low, 0), max(high, 0) or (0 if low else 1)
        unit = 10 ** math.floor(math.log10((high - low) / 4))
        step = next(n * unit for n in (1, 2, 5, 10) if 4 * n * unit >= high - low)
        step = max(step, 1) if integer_ticks else step
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([i * step for i in range(first, last + 1)])

    def __call__(self, value: float) -> float:
        """Return the position of `value` along the axis, clamped to between 0 and 1."""
        return min(max((value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 0), 1)


@dataclass(frozen=True)
class Chart:
    """A line chart: its title, its lines by name, and its two axes."""

    title: str
    lines: dict[str, list[Point]]
    x: Axis
    y: Axis
    labels: Sequence[str] = ()  # of the first line's points, if its x is not the step


def trade_off_chart(x: str, y: str, validations: Sequence[Mapping[str, float]]) -> Chart | None:
    """Build a chart of one metric against another, with a labelled point for each validation."""
    both = [each for each in validations if x in each and y in each]
    if not both:
        return None
    points = [(each[x], each[y]) for each in both]
    x_axis, y_axis = map(Axis.around, zip(*points, strict=True))
    labels = [f"step {each['step']}" for each in both]
    return Chart(f"{y} against {x}", {y: points}, x_axis, y_axis, labels)


def make_chart(
    title: str, lines: Mapping[str, Sequence[tuple[float, float | None]]], max_points: int = 120
) -> Chart | None:
    """Build a chart from named lines of (x, y) points, or return None if there are no points.

    Points whose y is None are dropped, and a long line is averaged down to `max_points`.
    """
    drawn = {
        name: _downsample([(x, y) for x, y in points if y is not None], max_points)
        for name, points in lines.items()
    }
    if not any(drawn.values()):
        return None
    xs, ys = zip(*(point for points in drawn.values() for point in points), strict=True)
    return Chart(title, drawn, Axis.around([0, *xs], integer_ticks=True), Axis.around(ys))


def _downsample(points: list[Point], max_points: int) -> list[Point]:
    """Return at most `max_points` points, each the mean of a run of consecutive ones."""
    parts = np.array_split(np.array(points), min(len(points), max_points)) if points else []
    return [(float(x), float(y)) for x, y in (part.mean(0) for part in parts)]
