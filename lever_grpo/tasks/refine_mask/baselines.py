"""Negative points that are placed without a look at the image."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from PIL import Image
from scipy import ndimage

from lever_grpo.core.seeds import random_for
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.tasks.negative_points.answers import Point
from lever_grpo.tasks.negative_points.scoring import Scorer, Truth
from lever_grpo.tasks.refine_mask.first_mask import FirstMask

_GRID, _CANDIDATES, _TRIED_ROWS = 32, 6, 32


def random_points(scorer: Scorer, split: Sequence[ChatRow]) -> Callable[[ChatRow], str]:
    """Return a baseline that answers with one random point of the first mask."""

    def answer(row: ChatRow) -> str:
        mask = FirstMask.of(row).mask()
        pixels = random_for("random points", row.key).permutation(np.argwhere(mask))[:1]
        points = ((pixels + 0.5) / mask.shape)[:, ::-1].tolist()
        return _written(scorer, row, list(map(tuple, points)))

    return answer


def fixed_points(scorer: Scorer, split: Sequence[ChatRow]) -> Callable[[ChatRow], str]:
    """Return a baseline that gives every row the same points, fitted to the split's true masks.

    The candidates are the places that are most often in the confusion region and least often in the
    object. Each is kept if it raises the mean IoU of the split's first rows.
    """

    def mean_iou(points: list[Point]) -> float:
        rows = split[:_TRIED_ROWS]
        return fmean(scorer.assess(row, _written(scorer, row, points)).iou for row in rows)

    merit = np.mean([_merit(row) for row in split], axis=0)
    peaks = np.argwhere((merit == ndimage.maximum_filter(merit, size=5)) & (merit > 0)).tolist()
    kept: list[Point] = []
    for y, x in sorted(peaks, key=lambda peak: -merit[tuple(peak)])[:_CANDIDATES]:
        candidate = [*kept, ((x + 0.5) / _GRID, (y + 0.5) / _GRID)]
        kept = max(kept, candidate, key=mean_iou)
    return lambda row: _written(scorer, row, kept)


def _merit(row: ChatRow) -> np.ndarray:
    """Return each cell's share in the confusion region less its share in the object, [y, x]."""
    truth, counted = Truth.of(row).decoded()
    merit = (FirstMask.of(row).mask() & ~truth & counted).astype(np.float32) - truth
    return np.asarray(Image.fromarray(merit).resize((_GRID, _GRID), Image.Resampling.BOX))


def _written(scorer: Scorer, row: ChatRow, points: Sequence[Point]) -> str:
    return scorer.notation.write(replace(FirstMask.of(row).marks, negatives=tuple(points)), row)
