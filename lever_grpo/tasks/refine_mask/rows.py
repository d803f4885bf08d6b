"""Rows of an image, a phrase and a rough box, which is given or else made from the true mask."""

from dataclasses import replace
from typing import Any

from lever_grpo.config.media import Segmenter
from lever_grpo.config.schema import Data
from lever_grpo.core.seeds import digest
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.pictures import Picture
from lever_grpo.data.records import Record
from lever_grpo.data.tables.cells import parse_cell
from lever_grpo.tasks.negative_points import masks, rows
from lever_grpo.tasks.negative_points.answers import Marks
from lever_grpo.tasks.negative_points.scoring import Scorer
from lever_grpo.tasks.refine_mask.first_mask import FirstMask

_LOOSENING = 0.25  # of the true box's width and height, on each side


def row(
    scorer: Scorer, segmenter: Segmenter, record: Record, data: Data, labelled: bool
) -> ChatRow:
    """Build a row whose image shows the first mask. Without a `box`, it needs the true mask."""
    given = parse_cell(record.fields.get(record.column("box", (), "box", required=False)))
    has_box = given not in (None, "")
    try:
        parsed = rows.row(scorer.notation, record, data, labelled or not has_box)
    except ValueError as error:
        raise error if labelled or has_box else ValueError(f"it has no box, and {error}") from None
    original = parsed.media[0]
    assert isinstance(original, Picture)
    if has_box:
        box = _unit_box(given, original.size())
    else:
        box = _loosened(masks.bounding_box(masks.decode(parsed.columns["mask"])))
    key = digest(original.key, box, segmenter.name, segmenter.size)[:24]
    picture = FirstMask(
        original.path, key, original=original, marks=Marks(box), segment=scorer.segment
    )
    return replace(parsed, media=(picture,))


def _loosened(box: tuple[float, ...]) -> tuple[float, ...]:
    left, top, right, bottom = box
    across, down = _LOOSENING * (right - left), _LOOSENING * (bottom - top)
    return _within_image((left - across, top - down, right + across, bottom + down))


def _unit_box(box: Any, size: masks.Size) -> tuple[float, ...]:
    """Scale a detector's box from pixels to 0..1. It may reach beyond the image."""
    is_numbers = isinstance(box, list) and all(type(edge) in (int, float) for edge in box)
    if is_numbers and len(box) == 4:
        edges = tuple(edge / side for edge, side in zip(box, size * 2, strict=True))
        left, top, right, bottom = unit = _within_image(edges)
        if left < right and top < bottom and max(box) > 1:
            return unit
    raise ValueError(f"the box must be [x1, y1, x2, y2] in pixels, and is {str(box)[:40]}")


def _within_image(box: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(min(max(edge, 0.0), 1.0) for edge in box)
