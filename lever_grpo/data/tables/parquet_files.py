"""Reading Parquet a few rows at a time, since a row may embed an image, or a mask as lists."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lever_grpo.data.limits import MAX_PARQUET_ROW, MAX_ROW
from lever_grpo.data.records import Record, locate_rows
from lever_grpo.errors import UserError
from lever_grpo.runtime.extras import require

_TOO_LARGE = f"unpacks to more than the limit of {MAX_ROW:,} values or {MAX_PARQUET_ROW:,} bytes"


def parquet_records(path: Path) -> Iterator[Record]:
    """Yield a record for each row of a Parquet file."""
    parquet = require("pyarrow.parquet", extra="datasets")
    try:
        file = parquet.ParquetFile(path)
        _check_row_groups(path, file.metadata)
        for where, row in locate_rows(path, _read_rows(path, file)):
            yield Record(where, row, file=path, is_padded=True)
    except MemoryError:
        raise UserError(f"{path}: there is not enough memory to unpack its rows.") from None
    except (OSError, ValueError, NotImplementedError, OverflowError) as error:
        raise UserError(f"{path}: not a whole Parquet file ({error}).") from None


def _check_row_groups(path: Path, metadata: Any) -> None:
    """Raise UserError if a row group's average row would unpack to more than the limits.

    A few bytes can stand for gigabytes, and the footer tells before any is unpacked.
    """
    first_row = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        rows = max(group.num_rows, 1)
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        if values > rows * MAX_ROW or group.total_byte_size > rows * MAX_PARQUET_ROW:
            raise UserError(f"{path}, from row {first_row}: a row {_TOO_LARGE}.")
        first_row += group.num_rows


def _read_rows(path: Path, file: Any) -> Iterator[dict[str, Any]]:
    """Yield each row as a dict. Raise UserError at a row that is over the limit in bytes."""
    rows_read = 0
    for batch in file.iter_batches(batch_size=32):
        size = len(batch) if batch.nbytes < 2**20 else 1  # a whole batch converts far quicker
        for part in (batch.slice(start, size) for start in range(0, len(batch), size)):
            if part.nbytes > MAX_PARQUET_ROW:
                raise UserError(f"{path}, row {rows_read + 1}: a row {_TOO_LARGE}.")
            yield from part.to_pylist()
            rows_read += len(part)
