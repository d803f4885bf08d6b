"""Reading and writing the policy's answer: a box, points on the object, and points off it."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.episodes.rewards.combined import block

MAX_POINTS = 32  # for positive and negative points each
Point = tuple[float, ...]


@dataclass(frozen=True)
class Marks:
    """A prompt for SAM2: a box, positive points and negative points, in 0..1 of the image."""

    box: tuple[float, ...]  # left, top, right, bottom
    points: tuple[Point, ...] = ()
    negatives: tuple[Point, ...] = ()

    def scaled(self, width: float, height: float, digits: int | None) -> dict[str, Any]:
        """Return the answer's JSON fields for an image of this size, rounded to `digits`."""

        def scale(values: tuple[float, ...]) -> list[float]:
            return [round(value * (width, height)[i % 2], digits) for i, value in enumerate(values)]

        return {
            "bbox": scale(self.box),
            "points": list(map(scale, self.points)),
            "negative_points": list(map(scale, self.negatives)),
        }


@dataclass(frozen=True)
class Notation:
    """The text format of answers, with coordinates in 0..1 or in the resized image's pixels."""

    coordinates: Literal["unit", "pixels"]

    @property
    def instruction(self) -> str:
        """The part of the prompt that tells the policy how to write its answer."""
        return (
            'Mark the object as <answer>{"bbox": [x1, y1, x2, y2], "points": [[x, y]], '
            '"negative_points": [[x, y]]}</answer>, '
            f"{self.range}. "
            "Negative points lie on what could be mistaken for it.\n"
        )

    @property
    def range(self) -> str:
        """What the coordinates count, in the prompt's words."""
        return "from 0 to 1" if self.coordinates == "unit" else "in pixels"

    def write(self, marks: Marks, row: ChatRow) -> str:
        """Format marks as an `<answer>` block for the row's image."""
        return f"<answer>{json.dumps(self.rounded(marks, row))}</answer>"

    def rounded(self, marks: Marks, row: ChatRow) -> dict[str, Any]:
        """Return an answer's JSON fields in this notation's coordinates."""
        return marks.scaled(*self.extent(row), 2 if self.coordinates == "unit" else None)

    def read(self, text: str, row: ChatRow) -> Marks | None:
        """Parse the marks in a text's first `<answer>` block, or return None if they are invalid.

        Valid marks have a box with an area, and lie wholly within the image.
        """
        extent = self.extent(row)
        try:
            values = answer_json(text)
            left, top, right, bottom = box = _normalise_coordinates(values["bbox"], extent * 2)
            points = [
                parse_points(values.get(key, []), extent) for key in ("points", "negative_points")
            ]
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        return Marks(box, *points) if left < right and top < bottom else None

    def extent(self, row: ChatRow) -> tuple[int, int]:
        """Return the coordinates of the image's bottom right corner in this notation."""
        assert self.coordinates == "unit" or row.seen_size
        return row.seen_size if row.seen_size and self.coordinates == "pixels" else (1, 1)


def answer_json(text: str) -> Any:
    """Parse a text's first `<answer>` block. Raises ValueError if there is none, or no JSON."""
    match = block("answer", text)
    return json.loads(match[1].strip().strip("`").removeprefix("json") if match else "")


def parse_points(values: Any, extent: tuple[int, int]) -> tuple[Point, ...]:
    """Return a list's distinct points, scaled to 0..1. Raises ValueError if there are too many."""
    points = tuple(dict.fromkeys(_normalise_coordinates(point, extent) for point in values))
    if not isinstance(values, list) or len(points) > MAX_POINTS:
        raise ValueError
    return points


def _normalise_coordinates(values: Any, limits: tuple[int, ...]) -> tuple[float, ...]:
    """Divide each coordinate by its limit. Raises ValueError unless it is from 0 to that limit."""
    pairs = list(zip(values, limits, strict=True))
    if not all(type(value) in (int, float) and 0 <= value <= limit for value, limit in pairs):
        raise ValueError
    return tuple(value / limit for value, limit in pairs)
