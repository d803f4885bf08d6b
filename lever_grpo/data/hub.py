"""Rows of a Hugging Face data set."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lever_grpo.data.records import Record, numbered
from lever_grpo.errors import UserError
from lever_grpo.runtime.extras import require

_HUB = re.compile(r"(?:hf:)?(?P<name>[^:@]+)(?::(?P<subset>[^@]+))?(?:@(?P<split>.+))?")


def hub_records(source: str, split: str) -> Iterator[Record]:
    datasets = require("datasets", extra="datasets")
    parts = _HUB.fullmatch(source)
    if parts is None:
        raise UserError(f"{source}: write a data set as hf:NAME, hf:NAME:SUBSET or hf:NAME@SPLIT.")
    try:
        table = datasets.load_dataset(parts["name"], parts["subset"], split=parts["split"] or split)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"{source}: no such file, and no such data set ({error}).") from None
    names = {k: v.names for k, v in table.features.items() if isinstance(v, datasets.ClassLabel)}
    for name, feature in table.features.items():
        if (undecoded := _undecoded(feature)) != feature:
            table = table.cast_column(name, undecoded)
    return (Record(where, row, names) for where, row in numbered(source, table))


def _undecoded(feature: Any) -> Any:
    """Media stay as their bytes, to be decoded when they are needed."""
    if isinstance(feature, dict):
        return {name: _undecoded(inner) for name, inner in feature.items()}
    if type(feature).__name__ in ("Image", "Video"):
        return replace(feature, decode=False)
    inner = getattr(feature, "feature", None)
    return feature if inner is None else replace(feature, feature=_undecoded(inner))
