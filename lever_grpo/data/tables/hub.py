"""Reading the rows of a Hugging Face data set, from the Hub or from `save_to_disk`'s folder."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lever_grpo.data.records import Record, locate_rows
from lever_grpo.errors import UserError
from lever_grpo.runtime.extras import require

_SOURCE = re.compile(r"(?:hf:)?(?P<name>[^:@]+)(?::(?P<subset>[^@]+))?(?:@(?P<split>.+))?")


def hub_records(source: str, split: str) -> Iterator[Record]:
    """Return a record for each row of a Hub data set. `split` applies unless `source` names one."""
    datasets = require("datasets", extra="datasets")
    if not (parts := _SOURCE.fullmatch(source)):
        raise UserError(f"{source}: write a data set as hf:NAME, hf:NAME:SUBSET or hf:NAME@SPLIT.")
    split = parts["split"] or ("validation" if split == "val" else split)
    try:
        table = datasets.load_dataset(parts["name"], parts["subset"], split=split)
    except ValueError as error:  # the library's message lists the subsets, or the splits
        cause = str(error).partition("\nExample of usage")[0].replace("\n", " ")
        raise UserError(
            f"{source}: can't load this data set ({cause}). "
            f"To name a subset or a split, write {parts['name']}:SUBSET@SPLIT."
        ) from None
    except (OSError, RuntimeError) as error:
        raise UserError(f"{source}: no such file, and no such data set ({error}).") from None
    return dataset_records(source, table, Path())


def saved_records(folder: Path) -> Iterator[Record]:
    """Return a record for each row of a folder that `Dataset.save_to_disk` wrote."""
    datasets = require("datasets", extra="datasets")
    try:
        table = datasets.load_from_disk(str(folder.absolute()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{folder}: not a whole saved data set ({error}).") from None
    # A cast would write into the user's folder. A new Dataset also drops a stored format, such as
    # "torch", which would hide columns and turn numbers into tensors.
    features = datasets.Features(_undecoded(table.features))
    table = datasets.Dataset(table.data, datasets.DatasetInfo(features=features))
    return dataset_records(folder, table, folder)


def dataset_records(source: object, table: Any, file: Path) -> Iterator[Record]:
    """Return a record for each row of a Dataset. `file` is where it is stored, if locally."""
    class_names = {}
    for name, feature in table.features.items():
        if type(feature).__name__ == "ClassLabel":
            class_names[name] = feature.names
        if (undecoded := _undecoded(feature)) != feature:
            table = table.cast_column(name, undecoded)
    rows = locate_rows(source, table)
    return (Record(where, row, class_names, file, is_padded=True) for where, row in rows)


def _undecoded(feature: Any) -> Any:
    """Return a feature with decoding turned off for each image and video in it.

    Media stay as their bytes, to be decoded when they are needed.
    """
    if isinstance(feature, dict):
        return {name: _undecoded(inner) for name, inner in feature.items()}
    if type(feature).__name__ in ("Image", "Video"):
        return replace(feature, decode=False)
    inner = getattr(feature, "feature", None)
    return feature if inner is None else replace(feature, feature=_undecoded(inner))
