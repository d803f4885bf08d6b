"""Reading rows that are Python objects: a `datasets.Dataset`, a data frame or a list of dicts."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lever_grpo.data.records import BadRows, Record, locate_rows
from lever_grpo.data.tables.hub import dataset_records
from lever_grpo.errors import UserError

_WAYS_OUT = {
    "DatasetDict": 'Pass one of its splits, such as rows["train"].',
    "IterableDataset": "Rows are shuffled and counted, so take some: list(rows.take(10_000)).",
    "str": "For a file or a Hub name, set data.train, data.val or data.test.",
}


def memory_records(name: str, rows: Any, bad: BadRows) -> Iterator[Record]:
    """Yield a record for each of the rows, which messages call `name`."""
    if type(rows).__name__ == "DataFrame":
        rows = rows.to_dict("records")
    is_dataset = hasattr(rows, "with_format") and hasattr(rows, "format")
    # A format such as "torch" hides columns and makes tensors of numbers. A transform is wanted.
    if is_dataset and rows.format["type"] != "custom":
        yield from dataset_records(name, rows.with_format(None), Path())
        return
    if not is_dataset and (isinstance(rows, str) or not isinstance(rows, Sequence)):
        kind = type(rows).__name__
        advice = _WAYS_OUT.get(kind, "Pass a datasets.Dataset or a list of dicts.")
        raise UserError(f"{name} can't be a {kind}. {advice}")
    for where, row in locate_rows(name, rows):
        if isinstance(row, Mapping):
            fields = {str(column): _without_arrays(value) for column, value in row.items()}
            yield Record(where, fields, is_padded=any(map(_is_from_arrow, row.values())))
        else:
            bad.add(f"{where}: a row must be a dict of columns, and is a {type(row).__name__}.")


def _is_from_arrow(value: Any) -> bool:
    """Return whether a cell is an array of objects, which is what pandas makes of Arrow's lists."""
    return isinstance(value, np.ndarray) and value.dtype == object


def _without_arrays(value: Any, is_inner: bool = False) -> Any:
    """Return a cell with lists in the place of pandas' arrays. One of numbers stays as it is."""
    if isinstance(value, np.ndarray | np.generic) and (is_inner or _is_from_arrow(value)):
        value = value.tolist()
    if type(value) is list:
        return [_without_arrays(item, True) for item in value]
    if type(value) is dict:
        return {key: _without_arrays(item, True) for key, item in value.items()}
    return value
