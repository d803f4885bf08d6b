"""What an answer is worth: its mask's IoU, and where its negative points fell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from lever_grpo.data.conversations import ChatRow
from lever_grpo.data.pictures import Picture
from lever_grpo.tasks.chat.rewards import answers_of
from lever_grpo.tasks.negative_points import masks
from lever_grpo.tasks.negative_points.answers import Marks, Notation


class Segments(Protocol):
    def mask(self, picture: Picture, marks: Marks) -> np.ndarray: ...


class Truth(NamedTuple):
    """A row's two masks as run lengths, in a form that can be a key."""

    size: tuple[int, ...]
    mask: str
    ignored: str

    @classmethod
    def of(cls, row: ChatRow) -> "Truth":
        mask, ignored = row.columns["mask"], row.columns["ignored"]
        return cls(tuple(mask["size"]), mask["counts"], ignored["counts"])

    def decoded(self) -> tuple[np.ndarray, np.ndarray]:
        """The true mask, and the pixels that count."""
        mask, ignored = ({"size": self.size, "counts": one} for one in (self.mask, self.ignored))
        return masks.decode(mask), ~masks.decode(ignored)


@dataclass(frozen=True)
class Assessment:
    marks: Marks | None  # None for an answer that is not valid; its mask is empty
    mask: masks.Rle
    overlap: tuple[int, int]  # the pixels of the intersection, and of the union
    overlap_without_negatives: tuple[int, int]
    negatives: tuple[int, int, int]  # all, those in the confusion region, and those in the object

    @property
    def iou(self) -> float:
        return self.overlap[0] / self.overlap[1]


TERMS: dict[str, Callable[[Assessment], float]] = {
    "iou": lambda one: one.iou,
    "negatives": lambda one: (one.negatives[1] - one.negatives[2]) / max(one.negatives[0], 1),
    "valid": lambda one: float(one.marks is not None),
}


class Scorer:
    def __init__(self, segmenter: Segments, notation: Notation) -> None:
        self.notation = notation
        # A group's samples often agree, if only in what they mark without their negatives.
        self._segment = lru_cache(4096)(lambda *asked: masks.encode(segmenter.mask(*asked)))
        self._assessed = lru_cache(4096)(self._assess)  # every term asks for the same

    def term(
        self,
        name: str,
        completions: Sequence[Any],
        lever_grpo_rows: Sequence[ChatRow],
        in_thought: Sequence[bool] | None = None,
    ) -> list[float]:
        pairs = zip(lever_grpo_rows, answers_of(completions, in_thought), strict=True)
        return [TERMS[name](self.assess(row, answer)) for row, answer in pairs]

    def assess(self, row: ChatRow, answer: str) -> Assessment:
        return self._assessed(row.media[0], Truth.of(row), self.notation.read(answer, row))

    def _assess(self, picture: Picture, known: Truth, marks: Marks | None) -> Assessment:
        truth, counted = known.decoded()
        mask = unguided = np.zeros_like(truth)
        if marks is not None:
            both = marks, replace(marks, negatives=())
            mask, unguided = (masks.decode(self._segment(picture, one)) for one in both)
        height, width = truth.shape
        places = [
            (min(int(y * height), height - 1), min(int(x * width), width - 1))
            for x, y in (marks.negatives if marks else ())
        ]
        confused, wrong = (
            sum(bool(region[at]) for at in places)
            for region in (unguided & ~truth & counted, truth)
        )
        with_them, without = (
            (int((one & truth).sum()), int(((one | truth) & counted).sum()))
            for one in (mask, unguided)
        )
        return Assessment(
            marks, masks.encode(mask), with_them, without, (len(places), confused, wrong)
        )

    def mask(self, row: ChatRow, marks: Marks) -> np.ndarray:
        return masks.decode(self._segment(row.media[0], marks))

    def details(self, row: ChatRow, answer: str) -> dict[str, Any]:
        found = self.assess(row, answer)
        counts = ("overlap", "overlap_without_negatives", "negatives")
        return {
            "input": row.columns["phrase"],
            "marks": found.marks and found.marks.scaled(1, 1, 4),
            "mask": found.mask,
            **{name: list(getattr(found, name)) for name in counts},
        }
