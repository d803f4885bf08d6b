"""Rows from a file, a folder of files or a Hugging Face data set. Values stay as written."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lever_grpo.config.paths import split_share
from lever_grpo.config.schema import Sources
from lever_grpo.data.delimited import read_delimited
from lever_grpo.data.files import parse_json, read_text
from lever_grpo.data.records import BadRows, Record
from lever_grpo.errors import UserError
from lever_grpo.extras import require

_DELIMITED = (".csv", ".tsv", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_DELIMITED, *_JSON, ".parquet")
_GOLDEN = (5**0.5 - 1) / 2
_HUB = re.compile(r"(?:hf:)?(?P<name>[^:@]+)(?::(?P<subset>[^@]+))?(?:@(?P<split>.+))?")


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
            records = _read_hub(source, "validation" if split == "val" else split)
        elif (own := special(path)) is not None:
            records = iter(own)
        else:
            files = _files_in(path) if path.is_dir() else [path]
            records = (replace(x, file=f) for f in files for x in _read(f, expected, bad))
        for count, record in enumerate(records, 1):
            if count * _GOLDEN % 1 < share:  # spread evenly, with no period that rows could share
                yield record
        if not count:
            raise UserError(f"{source}: there are no rows.")


def is_hub_name(source: str) -> bool:
    """`hf:NAME`, or `OWNER/NAME` where that can't be a local path."""
    path = Path(source)
    bare = re.fullmatch(r"\w[\w.-]*/[\w.:@-]+", source) and path.suffix.lower() not in _SUFFIXES
    return source.startswith("hf:") or bool(bare and not path.parent.exists())


def _files_in(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.iterdir()) if not file.name.startswith((".", "~$"))]
    return [file for file in files if file.suffix.lower() in set(_SUFFIXES) - {".txt"}]


def _read(path: Path, expected: Collection[str], bad: BadRows) -> Iterable[Record]:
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
        return _objects(list(_numbered(path, _rows_of(parse_json(text, path)))), bad)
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


def _numbered(source: object, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _objects(rows: list[tuple[str, Any]], bad: BadRows) -> list[Record]:
    for where, row in rows:
        if not isinstance(row, dict):
            bad.add(f"{where}: a row must be a JSON object, and this is a {type(row).__name__}.")
    return [Record(where, row) for where, row in rows if isinstance(row, dict)]


def _read_parquet(path: Path) -> Iterator[Record]:
    """A row at a time, since it may embed an image, or a mask as lists."""
    parquet = require("pyarrow.parquet", extra="datasets")
    try:
        batches = parquet.ParquetFile(path).iter_batches(batch_size=32)
        # Small batches are converted whole, which is far quicker.
        parts = (p for b in batches for p in ([b] if b.nbytes < 2**20 else _single_rows(b)))
        rows = (row for part in parts for row in part.to_pylist())
        yield from (Record(*row) for row in _numbered(path, rows))
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: not a whole Parquet file ({error}).") from None


def _single_rows(batch: Any) -> Iterator[Any]:
    return (batch.slice(row, 1) for row in range(len(batch)))


def _read_hub(source: str, split: str) -> Iterator[Record]:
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
    return (Record(where, row, names) for where, row in _numbered(source, table))


def _undecoded(feature: Any) -> Any:
    """Media stay as their bytes, to be decoded when they are needed."""
    if isinstance(feature, dict):
        return {name: _undecoded(inner) for name, inner in feature.items()}
    if type(feature).__name__ in ("Image", "Video"):
        return replace(feature, decode=False)
    inner = getattr(feature, "feature", None)
    return feature if inner is None else replace(feature, feature=_undecoded(inner))
