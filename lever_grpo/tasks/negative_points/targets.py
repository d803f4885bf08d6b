"""Making SFT targets from true masks."""

from dataclasses import replace

from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.tasks.negative_points import masks
from lever_grpo.tasks.negative_points.answers import Marks
from lever_grpo.tasks.negative_points.scoring import Scorer, Truth

_MAX_POINTS, _MAX_NEGATIVES = 2, 3


def target(scorer: Scorer, row: ChatRow) -> str:
    """Write a row's SFT answer: its mask's box and deepest points, and helpful negatives."""
    truth, _ = Truth.of(row).decoded()
    box = _with_min_side(masks.bounding_box(truth))
    marks = Marks(box, tuple(masks.deepest_points(truth, _MAX_POINTS)))
    return with_helpful_negatives(scorer, row, marks)


def with_helpful_negatives(scorer: Scorer, row: ChatRow, marks: Marks) -> str:
    """Write the marks as an answer, with those of the confusion region's points that raise IoU.

    Each candidate is scored from its written text, so that rounding is taken into account.
    """
    (truth, counted), write = Truth.of(row).decoded(), scorer.notation.write
    best = scorer.assess(row, write(marks, row))
    confusion = masks.decode(best.mask) & ~truth & counted
    for point in masks.deepest_points(confusion, _MAX_NEGATIVES):
        candidate = replace(marks, negatives=(*marks.negatives, point))
        assessment = scorer.assess(row, write(candidate, row))
        if assessment.iou > best.iou and assessment.negatives[0] == assessment.negatives[1]:
            marks, best = candidate, assessment
    return write(marks, row)


def _with_min_side(box: tuple[float, ...], min_side: float = 0.012) -> tuple[float, ...]:
    """Grow a box to at least `min_side` each way, so that it keeps an area when rounded."""
    left, top = (min(edge, 1 - min_side) for edge in box[:2])
    return left, top, max(box[2], left + min_side), max(box[3], top + min_side)
