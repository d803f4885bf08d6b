"""The policy's answer: a box, points on the object, and points that are not on it."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from lever_grpo.data.conversations import ChatRow
from lever_grpo.tasks.chat.rewards import block

MAX_POINTS = 32  # of each kind
Point = tuple[float, ...]


@dataclass(frozen=True)
class Marks:
    """In 0..1 of the image's width and height."""

    box: tuple[float, ...]  # left, top, right, bottom
    points: tuple[Point, ...] = ()
    negatives: tuple[Point, ...] = ()

    def scaled(self, width: float, height: float, digits: int | None) -> dict[str, Any]:
        def scale(values: tuple[float, ...]) -> list[float]:
            return [round(v * (width, height)[i % 2], digits) for i, v in enumerate(values)]

        return {
            "bbox": scale(self.box),
            "points": list(map(scale, self.points)),
            "negative_points": list(map(scale, self.negatives)),
        }


@dataclass(frozen=True)
class Notation:
    coordinates: Literal["unit", "pixels"]

    @property
    def instruction(self) -> str:
        return (
            'Mark the object as <answer>{"bbox": [x1, y1, x2, y2], "points": [[x, y]], '
            '"negative_points": [[x, y]]}</answer>, '
            f"{'from 0 to 1' if self.coordinates == 'unit' else 'in pixels'}. "
            "Negative points lie on what could be mistaken for it.\n"
        )

    def write(self, marks: Marks, row: ChatRow) -> str:
        values = marks.scaled(*self._extent(row), 2 if self.coordinates == "unit" else None)
        return f"<answer>{json.dumps(values)}</answer>"

    def read(self, text: str, row: ChatRow) -> Marks | None:
        """None for anything but a box with an area, and points, all within the image."""
        found, extent = block("answer", text), self._extent(row)
        try:
            values = json.loads(found[1].strip().strip("`").removeprefix("json") if found else "")
            left, top, right, bottom = box = _numbers(values["bbox"], extent * 2)
            points = [_points(values.get(key, []), extent) for key in ("points", "negative_points")]
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        return Marks(box, *points) if left < right and top < bottom else None

    def _extent(self, row: ChatRow) -> tuple[int, int]:
        assert self.coordinates == "unit" or row.seen_size
        return row.seen_size if row.seen_size and self.coordinates == "pixels" else (1, 1)


def _points(values: Any, extent: tuple[int, int]) -> tuple[Point, ...]:
    points = tuple(dict.fromkeys(_numbers(one, extent) for one in values))  # a repeat counts once
    if not isinstance(values, list) or len(points) > MAX_POINTS:
        raise ValueError
    return points


def _numbers(values: Any, limits: tuple[int, ...]) -> tuple[float, ...]:
    pairs = list(zip(values, limits, strict=True))
    if not all(type(value) in (int, float) and 0 <= value <= limit for value, limit in pairs):
        raise ValueError
    return tuple(value / limit for value, limit in pairs)
