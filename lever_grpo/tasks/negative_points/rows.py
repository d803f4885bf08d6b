"""Parsing rows of an image, a phrase and a mask, including those with Seg-Zero's columns."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lever_grpo.config.schema import Data
from lever_grpo.data.chat.conversations import ChatRow, chat_row
from lever_grpo.data.limits import MAX_PIXELS
from lever_grpo.data.media import media_of
from lever_grpo.data.pictures import Picture
from lever_grpo.data.records import Record, column_key, missing_column
from lever_grpo.data.tables.cells import parse_cell
from lever_grpo.tasks.negative_points import masks
from lever_grpo.tasks.negative_points.answers import Notation

PHRASE_COLUMNS = ("phrase", "problem", "text", "prompt", "question")


def row(notation: Notation, record: Record, data: Data, labelled: bool) -> ChatRow:
    """Build a chat row that asks for the object that a phrase names in an image.

    If `labelled`, the columns `mask` and `ignored` hold the true mask and the pixels that are left
    out of scoring, as RLE.
    """
    [phrase] = record.texts(record.column(data.input_column, PHRASE_COLUMNS, "input"))
    folder = record.folder(data.media_root)
    media = media_of(record, data)
    if len(media) != 1 or not isinstance(media[0], Picture):
        raise ValueError("it needs one image, in a column named image")
    # The instruction comes first, so that a step's prompts share it as a prefix.
    prompt = f"{notation.instruction}<image>{phrase.replace('<image>', '').strip()}"
    if not labelled:
        return chat_row(prompt, media=media, where=record.where)
    size = media[0].size()
    column = record.column(data.target_column, ["mask", "segmentation"], "target", False)
    if not column and (shapes := record.column("shapes", (), "target", False)):
        mask, ignored = _masks_from_shapes(parse_cell(record.fields[shapes]), size)
    else:
        value = (
            parse_cell(record.fields[column]) if column else _mask_path_by_id(record, data, folder)
        )
        mask, ignored = _read_mask(value, size, record, folder)
    if not mask.any():
        raise ValueError("the mask is empty")
    used = (column_key(column), "image", "shapes")
    columns = {name: record.fields[name] for name in record.fields if column_key(name) not in used}
    columns |= {"phrase": phrase, "mask": masks.encode(mask), "ignored": masks.encode(ignored)}
    task = record.task(data.task_column)
    return chat_row(
        prompt, columns=columns, media=media, family=media[0].key, task=task, where=record.where
    )


def _mask_path_by_id(record: Record, data: Data, folder: Path) -> Path:
    """Return the path of the PNG or `.npy` file that is named after a record's id."""
    if data.target_column or not (column := record.column("id", (), "target", False)):
        raise missing_column(record.fields, data.target_column, ["mask"], "target")
    name = record.fields[column]
    paths = [
        Path(x, f"{name}.{suffix}") for x in ("masks", "gt_masks") for suffix in ("png", "npy")
    ]
    return next((path for path in paths if (folder / path).is_file()), paths[0])


def _read_mask(
    value: Any, size: masks.Size, record: Record, folder: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Read a mask and its void. Seg-Zero's has the size of its image before that was scaled."""
    try:
        return masks.read(value, size, folder)
    except ValueError:
        if not {"img_width", "img_height"} <= record.fields.keys():
            raise
    stated = int(record.fields["img_width"]), int(record.fields["img_height"])
    if not 0 < stated[0] * stated[1] <= MAX_PIXELS:
        raise ValueError(f"img_width and img_height are past the limit of {MAX_PIXELS:,} pixels")
    mask, void = (
        np.asarray(Image.fromarray(x).resize(size)) for x in masks.read(value, stated, folder)
    )
    return mask, void


def _masks_from_shapes(shapes: Any, size: masks.Size) -> tuple[np.ndarray, np.ndarray]:
    """Return the target and the ignored pixels, [height, width] each, of ReasonSeg's shapes.

    A smaller shape lies on top of a larger one.
    """
    try:
        shapes = [shape for shape in shapes if shape["label"].casefold() != "flag"]
        polygons = masks.parse_polygons(list(map(_outline, shapes)), size)
    except (TypeError, KeyError, AttributeError):
        raise ValueError("each of its shapes needs a label and points") from None
    target, ignored = np.zeros((2, *size[::-1]), dtype=bool)
    regions = [masks.rasterise([polygon], size) for polygon in polygons]
    for i in sorted(range(len(regions)), key=lambda i: -masks.area(regions[i])):
        inside, is_ignored = masks.decode(regions[i]), "ignore" in shapes[i]["label"].casefold()
        target[inside], ignored[inside] = not is_ignored, is_ignored
    return target, ignored


def _outline(shape: Mapping[str, Any]) -> Any:
    """Return the corners of one of LabelMe's shapes, of which some are given by two points."""
    kind, points = shape.get("shape_type") or "polygon", shape["points"]
    if kind == "rectangle" and len(points) == 2:
        (left, top), (right, bottom) = points
        return [[left, top], [right, top], [right, bottom], [left, bottom]]
    if kind == "circle":
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        return np.c_[np.cos(angles), np.sin(angles)] * math.dist(*points) + points[0]
    if kind not in ("polygon", "rectangle", "linestrip"):
        raise ValueError(f"it has a shape of the type {str(kind)[:40]}, whose area is not read")
    return points
