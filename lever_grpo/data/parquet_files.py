"""Parquet, a few rows at a time, since one may embed an image, or a mask as lists."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lever_grpo.data.limits import MAX_PARQUET_ROW, MAX_ROW
from lever_grpo.data.records import Record, numbered
from lever_grpo.errors import UserError
from lever_grpo.runtime.extras import require

_BATCH = 32
_TOO_LARGE = (
    f"a row unpacks to more than the limit of {MAX_ROW:,} values or {MAX_PARQUET_ROW:,} bytes"
)


def parquet_records(path: Path) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", extra="datasets")
    try:
        file = parquet.ParquetFile(path)
        _check_row_groups(path, file.metadata)
        yield from (Record(*row, file=path) for row in numbered(path, _rows(path, file)))
    except MemoryError:
        raise UserError(f"{path}: there is not enough memory to unpack its rows.") from None
    except (OSError, ValueError, NotImplementedError, OverflowError) as error:
        raise UserError(f"{path}: not a whole Parquet file ({error}).") from None


def _check_row_groups(path: Path, metadata: Any) -> None:
    """A few bytes can stand for gigabytes, and the footer tells before any is unpacked."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        rows = max(group.num_rows, 1)
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        if values > rows * MAX_ROW or group.total_byte_size > rows * MAX_PARQUET_ROW:
            raise UserError(f"{path}, from row {first}: {_TOO_LARGE}.")
        first += group.num_rows


def _rows(path: Path, file: Any) -> Iterator[dict[str, Any]]:
    done = 0
    for batch in file.iter_batches(batch_size=_BATCH):
        size = len(batch) if batch.nbytes < 2**20 else 1  # a whole batch converts far quicker
        for part in (batch.slice(start, size) for start in range(0, len(batch), size)):
            if part.nbytes > MAX_PARQUET_ROW:
                raise UserError(f"{path}, row {done + 1}: {_TOO_LARGE}.")
            yield from part.to_pylist()
            done += len(part)
