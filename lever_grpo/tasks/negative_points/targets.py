"""SFT targets from masks. Each is judged as it would be written, rounding and all."""

from dataclasses import replace

from lever_grpo.data.conversations import ChatRow
from lever_grpo.tasks.negative_points import masks
from lever_grpo.tasks.negative_points.answers import Marks
from lever_grpo.tasks.negative_points.scoring import Scorer, Truth

_POINTS, _NEGATIVES_TRIED = 2, 3


def target(scorer: Scorer, row: ChatRow) -> str:
    """The mask's box, its deepest points, and those negatives that raise the IoU."""
    (truth, counted), write = Truth.of(row).decoded(), scorer.notation.write
    marks = Marks(
        _at_least_a_step(masks.box_of(truth)), tuple(masks.deepest_points(truth, _POINTS))
    )
    best = scorer.assess(row, write(marks, row))
    confusion = masks.decode(best.mask) & ~truth & counted
    for point in masks.deepest_points(confusion, _NEGATIVES_TRIED):
        more = replace(marks, negatives=(*marks.negatives, point))
        tried = scorer.assess(row, write(more, row))
        if tried.iou > best.iou and tried.negatives[0] == tried.negatives[1]:
            marks, best = more, tried
    return write(marks, row)


def _at_least_a_step(box: tuple[float, ...], step: float = 0.012) -> tuple[float, ...]:
    """So that a tiny object's box still has an area once it is rounded."""
    left, top = (min(edge, 1 - step) for edge in box[:2])
    return left, top, max(box[2], left + step), max(box[3], top + step)
