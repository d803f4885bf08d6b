"""Rows of an image, a phrase and a mask. Seg-Zero's columns are among them."""

from pathlib import Path
from typing import Any

import numpy as np

from lever_grpo.config.schema import Data
from lever_grpo.data.cells import unpacked
from lever_grpo.data.conversations import ChatRow, chat_row
from lever_grpo.data.media import media_of
from lever_grpo.data.pictures import Picture
from lever_grpo.data.records import Record, column_key, missing_column
from lever_grpo.tasks.negative_points import masks
from lever_grpo.tasks.negative_points.answers import Notation

PHRASES = ("phrase", "problem", "text", "prompt", "question")


def row(notation: Notation, record: Record, data: Data, labelled: bool) -> ChatRow:
    [phrase] = record.texts(record.column(data.input_column, PHRASES, "input"))
    folder = record.folder(data.media_root)
    media = media_of(record, data.media_root)
    if len(media) != 1 or not isinstance(media[0], Picture):
        raise ValueError("it needs one image, in a column named image")
    # The instruction comes first, so that the prompts of a step share it.
    prompt = f"{notation.instruction}<image>{phrase.replace('<image>', '').strip()}"
    if not labelled:
        return chat_row(prompt, media=media, where=record.where)
    size, source = (
        media[0].size(),
        record.column(data.target_column, ["mask", "segmentation"], "target", False),
    )
    if not source and (shapes := record.column("shapes", (), "target", False)):
        mask, ignored = _of_shapes(unpacked(record.fields[shapes]), size)
    else:
        value = unpacked(record.fields[source]) if source else _mask_by_id(record, data, folder)
        mask, ignored = masks.read(value, size, folder), np.zeros(size[::-1], dtype=bool)
    if not mask.any():
        raise ValueError("the mask is empty")
    columns = {
        k: v
        for k, v in record.fields.items()
        if column_key(k) not in (column_key(source), "image", "shapes")
    }
    columns |= {"phrase": phrase, "mask": masks.encode(mask), "ignored": masks.encode(ignored)}
    task = record.task(data.task_column)
    return chat_row(
        prompt, columns=columns, media=media, family=media[0].key, task=task, where=record.where
    )


def _mask_by_id(record: Record, data: Data, folder: Path) -> Path:
    if data.target_column or not (column := record.column("id", (), "target", False)):
        raise missing_column(record.fields, data.target_column, ["mask"], "target")
    names = [f"masks/{record.fields[column]}.{suffix}" for suffix in ("png", "npy")]
    return next((Path(name) for name in names if (folder / name).is_file()), Path(names[0]))


def _of_shapes(shapes: Any, size: masks.Size) -> tuple[np.ndarray, np.ndarray]:
    """ReasonSeg's target and ignored pixels. A smaller shape lies on top of a larger one."""
    try:
        kept = [one for one in shapes if one["label"].casefold() != "flag"]
        outlines = masks.outlines([one["points"] for one in kept], size)
    except (TypeError, KeyError, AttributeError):
        raise ValueError("each of its shapes needs a label and points") from None
    target, ignored = np.zeros((2, *size[::-1]), dtype=bool)
    drawn = [
        (masks.fill([own], size), one["label"]) for own, one in zip(outlines, kept, strict=True)
    ]
    for rle, label in sorted(drawn, key=lambda one: -masks.area(one[0])):
        inside, is_ignored = masks.decode(rle), "ignore" in label.casefold()
        target[inside], ignored[inside] = not is_ignored, is_ignored
    return target, ignored
