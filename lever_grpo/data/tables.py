"""Rows from a file, a folder of files or a Hugging Face data set. Values stay as written."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path

from lever_grpo.config.paths import split_share
from lever_grpo.config.schema import Sources
from lever_grpo.data.delimited import delimited_records
from lever_grpo.data.hub import hub_records
from lever_grpo.data.json_files import json_records
from lever_grpo.data.parquet_files import parquet_records
from lever_grpo.data.records import BadRows, Record
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

_DELIMITED = (".csv", ".tsv", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_DELIMITED, *_JSON, ".parquet")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SAVE_AS_CSV = 'a workbook is not read. Save its sheet as "CSV UTF-8".'
_GOLDEN = (5**0.5 - 1) / 2

# For files that are no tables, such as COCO's. None leaves the path to the usual readers.
Special = Callable[[Path], Iterable[Record] | None]


def read_table(
    given: Sources,
    split: str,
    expected: Collection[str],
    bad: BadRows,
    special: Special = lambda path: None,
) -> Iterator[Record]:
    """`expected` holds column names that help to find a header; `split` is for the Hub."""
    for source, share in map(split_share, [given] if isinstance(given, str) else given):
        path, count = Path(source).expanduser(), 0
        if is_hub_name(source):
            records = hub_records(source, "validation" if split == "val" else split)
        elif (own := special(path)) is not None:
            records = iter(own)
        else:
            files = _files_in(path) if path.is_dir() else [path]
            records = chain.from_iterable(_read(file, expected, bad) for file in files)
        for count, record in enumerate(records, 1):
            if count * _GOLDEN % 1 < share:  # spread evenly, with no period that rows could share
                yield record
        if not count:
            bad.report()
            raise UserError(f"{source}: there are no rows.")


def is_hub_name(source: str) -> bool:
    """`hf:NAME`, or `OWNER/NAME` where that can't be a local path."""
    path = Path(source)
    is_file = path.suffix.lower() in (*_SUFFIXES, *_WORKBOOKS)
    bare = re.fullmatch(r"\w[\w.-]*/[\w.:@-]+", source) and not is_file
    return source.startswith("hf:") or bool(bare and not path.parent.exists())


def _files_in(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.iterdir()) if not file.name.startswith((".", "~$"))]
    tables = [file for file in files if file.suffix.lower() in set(_SUFFIXES) - {".txt"}]
    workbooks = [file for file in files if file.suffix.lower() in _WORKBOOKS]
    if tables and workbooks:
        console.warn(f"{workbooks[0]}: {_SAVE_AS_CSV}")
    return tables or workbooks


def _read(path: Path, expected: Collection[str], bad: BadRows) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if not path.exists():
        raise UserError(f"{path}: there is no such file.")
    if suffix in _DELIMITED:
        return delimited_records(path, expected, bad)
    if suffix in _JSON:
        return json_records(path, bad)
    if suffix == ".parquet":
        return parquet_records(path)
    if suffix in _WORKBOOKS:
        raise UserError(f"{path}: {_SAVE_AS_CSV}")
    raise UserError(f"{path}: can't read this kind of file. Use one of: {', '.join(_SUFFIXES)}.")
