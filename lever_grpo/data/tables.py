"""Rows from a file, a folder of files or a Hugging Face data set. Values stay as written."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from lever_grpo.config.schema import Sources
from lever_grpo.data.delimited import read_delimited
from lever_grpo.data.files import parse_json, read_text
from lever_grpo.data.records import BadRows, Record
from lever_grpo.errors import UserError
from lever_grpo.extras import require

_DELIMITED = (".csv", ".tsv", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_DELIMITED, *_JSON, ".parquet")
_HUB = re.compile(r"(?:hf:)?(?P<name>[^:@]+)(?::(?P<subset>[^@]+))?(?:@(?P<split>.+))?")


def read_table(given: Sources, split: str, expected: Collection[str], bad: BadRows) -> list[Record]:
    """`expected` holds column names that help to find a header; `split` is for the Hub."""
    sources = [given] if isinstance(given, str) else given
    return [record for source in sources for record in _read_source(source, split, expected, bad)]


def _read_source(source: str, split: str, expected: Collection[str], bad: BadRows) -> list[Record]:
    path = Path(source).expanduser()
    if is_hub_name(source):
        records = _read_hub(source, "validation" if split == "val" else split)
    elif path.is_dir():
        records = [record for file in _files_in(path) for record in _read(file, expected, bad)]
    else:
        records = _read(path, expected, bad)
    if not records:
        raise UserError(f"{source}: there are no rows.")
    return records


def is_hub_name(source: str) -> bool:
    """`hf:NAME`, or `OWNER/NAME` where that can't be a local path."""
    path = Path(source)
    bare = re.fullmatch(r"\w[\w.-]*/[\w.:@-]+", source) and path.suffix.lower() not in _SUFFIXES
    return source.startswith("hf:") or bool(bare and not path.parent.exists())


def _files_in(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.iterdir()) if not file.name.startswith((".", "~$"))]
    return [file for file in files if file.suffix.lower() in set(_SUFFIXES) - {".txt"}]


def _read(path: Path, expected: Collection[str], bad: BadRows) -> list[Record]:
    suffix = path.suffix.lower()
    if not path.exists():
        raise UserError(f"{path}: there is no such file.")
    if suffix in _DELIMITED:
        return read_delimited(path, expected, bad)
    if suffix in _JSON:
        return _read_json(path, bad)
    if suffix == ".parquet":
        return _read_parquet(path)
    raise UserError(f"{path}: can't read this kind of file. Use one of: {', '.join(_SUFFIXES)}.")


def _read_json(path: Path, bad: BadRows) -> list[Record]:
    text = read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = lines[0][1].strip()
    one_a_line = first.startswith("{") and (first.endswith("}") or path.suffix.lower() != ".json")
    if not one_a_line or len(lines) == 1:
        return _objects(_numbered(path, _rows_of(parse_json(text, path))), bad)
    rows = []
    for row, (number, line) in enumerate(lines, 1):
        where = f"{path}, row {row} (line {number})"
        try:
            rows.append((where, parse_json(line, where)))
        except UserError as error:
            bad.add(error)
    return _objects(rows, bad)


def _rows_of(document: Any) -> list[Any]:
    """A list of rows, a list under a wrapper's only key, or a single row."""
    if isinstance(document, dict) and len(document) == 1:
        [inner] = document.values()
        document = inner if isinstance(inner, list) else document
    return document if isinstance(document, list) else [document]


def _numbered(source: object, rows: Iterable[Any]) -> list[tuple[str, Any]]:
    return [(f"{source}, row {number}", row) for number, row in enumerate(rows, 1)]


def _objects(rows: list[tuple[str, Any]], bad: BadRows) -> list[Record]:
    for where, row in rows:
        if not isinstance(row, dict):
            bad.add(f"{where}: a row must be a JSON object, and this is a {type(row).__name__}.")
    return [Record(where, row) for where, row in rows if isinstance(row, dict)]


def _read_parquet(path: Path) -> list[Record]:
    parquet = require("pyarrow.parquet", extra="datasets")
    try:
        rows = parquet.read_table(path).to_pylist()
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: not a whole Parquet file ({error}).") from None
    return [Record(*row) for row in _numbered(path, rows)]


def _read_hub(source: str, split: str) -> list[Record]:
    datasets = require("datasets", extra="datasets")
    parts = _HUB.fullmatch(source)
    if parts is None:
        raise UserError(f"{source}: write a data set as hf:NAME, hf:NAME:SUBSET or hf:NAME@SPLIT.")
    try:
        table = datasets.load_dataset(parts["name"], parts["subset"], split=parts["split"] or split)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"{source}: no such file, and no such data set ({error}).") from None
    names = {k: v.names for k, v in table.features.items() if isinstance(v, datasets.ClassLabel)}
    return [Record(where, row, names) for where, row in _numbered(source, table)]
