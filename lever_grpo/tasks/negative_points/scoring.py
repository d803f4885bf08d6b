"""Scoring an answer by its mask's IoU, and by where its negative points fell.

The confusion region is what the segmenter wrongly includes when it is given no negative points.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.pictures import Picture
from lever_grpo.episodes.rewards.combined import InThought, strip_thinking
from lever_grpo.tasks.negative_points import masks
from lever_grpo.tasks.negative_points.answers import Marks, Notation


class MaskPredictor(Protocol):
    """A model that turns an image and marks into a mask, as SAM2 does."""

    def mask(self, picture: Picture, marks: Marks) -> np.ndarray:
        """Return the mask that the marks select, as booleans [height, width]."""


class Truth(NamedTuple):
    """A row's true mask and ignored pixels as RLE strings, which can be a cache key."""

    size: tuple[int, ...]
    mask: str
    ignored: str

    @classmethod
    def of(cls, row: ChatRow) -> "Truth":
        """Read the truth from a labelled row's columns."""
        mask, ignored = row.columns["mask"], row.columns["ignored"]
        return cls(tuple(mask["size"]), mask["counts"], ignored["counts"])

    def decoded(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the true mask and the pixels that are not ignored, as booleans [height, width]."""
        mask, ignored = ({"size": self.size, "counts": runs} for runs in (self.mask, self.ignored))
        return masks.decode(mask), ~masks.decode(ignored)


@dataclass(frozen=True)
class Assessment:
    """One answer's predicted mask, and how it and the negative points compare with the truth."""

    marks: Marks | None  # None for an answer that is not valid; its mask is empty
    mask: masks.Rle
    overlap: tuple[int, int]  # the pixels of the intersection, and of the union
    overlap_without_negatives: tuple[int, int]
    # How many negative points there are: in all, in the confusion region, and in the object.
    negatives: tuple[int, int, int]

    @property
    def iou(self) -> float:
        """The intersection over union of the predicted and the true mask."""
        return self.overlap[0] / self.overlap[1]

    @property
    def gain(self) -> float:
        """What the negative points add to the IoU."""
        return self.iou - self.overlap_without_negatives[0] / self.overlap_without_negatives[1]

    @property
    def negative_score(self) -> float:
        """The share of negative points in the confusion region less that in the object, times IoU.

        Without that factor a wrong box would pay, since all of its mask is confusion.
        """
        count, in_confusion, in_object = self.negatives
        return self.iou * (in_confusion - in_object) / max(count, 1)


TERMS: dict[str, Callable[[Assessment], float]] = {
    "iou": lambda assessment: assessment.iou,
    "gain": lambda assessment: assessment.gain,
    "negatives": lambda assessment: assessment.negative_score,
    "valid": lambda assessment: float(assessment.marks is not None),
}


class Scorer:
    """Turns the policy's answers into masks and compares them with the truth, with caching."""

    def __init__(self, segmenter: MaskPredictor, notation: Notation) -> None:
        self.notation = notation
        # A group's rollouts often have the same marks, at least once their negatives are dropped.
        self.segment = lru_cache(4096)(lambda *args: masks.encode(segmenter.mask(*args)))
        self._assess_cached = lru_cache(4096)(self._assess)  # every reward term needs the same one

    def reward(
        self,
        name: str,
        completions: Sequence[Any],
        lever_grpo_rows: Sequence[ChatRow],
        in_thought: InThought = None,
        log_metric: Callable[[str, float], None] = lambda name, value: None,
    ) -> list[float]:
        """Return the reward term `TERMS[name]` for each completion."""
        pairs = zip(lever_grpo_rows, strip_thinking(completions, in_thought), strict=True)
        assessments = [self.assess(row, answer) for row, answer in pairs]
        count, in_confusion, in_object = np.sum([x.negatives for x in assessments], axis=0)
        log_metric("negatives/in_confusion", in_confusion / max(count, 1))
        log_metric("negatives/in_object", in_object / max(count, 1))
        return list(map(TERMS[name], assessments))

    def assess(self, row: ChatRow, answer: str) -> Assessment:
        """Parse an answer, segment the row's image by it, and compare the mask with the truth."""
        return self.assess_marks(row, self.notation.read(answer, row))

    def assess_marks(self, row: ChatRow, marks: Marks | None) -> Assessment:
        """Segment the row's image by these marks, and compare the mask with the truth."""
        return self._assess_cached(self.picture(row), Truth.of(row), marks)

    def picture(self, row: ChatRow) -> Picture:
        """Return the image that the segmenter gets for a row."""
        assert isinstance(row.media[0], Picture)
        return row.media[0]

    def _assess(self, picture: Picture, truth: Truth, marks: Marks | None) -> Assessment:
        """Segment with and without the negative points, and compare both masks with the truth."""
        true_mask, counted = truth.decoded()
        mask = mask_without = np.zeros_like(true_mask)
        if marks is not None:
            mask = masks.decode(self.segment(picture, marks))
            mask_without = masks.decode(self.segment(picture, replace(marks, negatives=())))
        height, width = true_mask.shape
        pixels = [
            (min(int(y * height), height - 1), min(int(x * width), width - 1))
            for x, y in (marks.negatives if marks else ())
        ]
        confusion = mask_without & ~true_mask & counted
        hits = [sum(bool(region[pixel]) for pixel in pixels) for region in (confusion, true_mask)]
        overlap, overlap_without = (
            (int((predicted & true_mask).sum()), int(((predicted | true_mask) & counted).sum()))
            for predicted in (mask, mask_without)
        )
        negatives = len(pixels), hits[0], hits[1]
        return Assessment(marks, masks.encode(mask), overlap, overlap_without, negatives)

    def mask(self, row: ChatRow, marks: Marks) -> np.ndarray:
        """Return the segmenter's mask for the row's image, as booleans [height, width]."""
        return masks.decode(self.segment(self.picture(row), marks))

    def details(self, row: ChatRow, answer: str) -> dict[str, Any]:
        """Return what a prediction records of an answer: its marks, its mask and their counts."""
        assessment = self.assess(row, answer)
        counts = ("overlap", "overlap_without_negatives", "negatives")
        return {
            "input": row.columns["phrase"],
            "marks": assessment.marks and assessment.marks.scaled(1, 1, 4),
            "mask": assessment.mask,
            **{name: list(getattr(assessment, name)) for name in counts},
        }
