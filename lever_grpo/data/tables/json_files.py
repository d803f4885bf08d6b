"""Reading JSON documents and JSON Lines, whichever of the two the file's name claims."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from lever_grpo.data.limits import MAX_DEPTH, MAX_DOCUMENT, MAX_FIELD, MAX_ROW
from lever_grpo.data.records import BadRows, Record, locate_rows
from lever_grpo.data.tables.formats import format_of, is_gzipped
from lever_grpo.data.tables.text_files import open_text
from lever_grpo.errors import UserError

CONVERSATION_COLUMNS = ("prompt", "messages", "conversations", "conversation")
_CONTAINERS = (dict, list)


def json_records(path: Path, bad: BadRows, encoding: str | None = None) -> Iterator[Record]:
    """Yield a record for each row of a JSON or JSON Lines file."""
    read = partial(_line_rows, bad=bad) if is_json_lines(path, encoding) else _document_rows
    for where, row in read(path, encoding):
        if isinstance(row, dict):
            yield Record(where, row, file=path)
        else:
            bad.add(f"{where}: a row must be a JSON object, and this is a {type(row).__name__}.")


def is_json_lines(path: Path, encoding: str | None = None) -> bool:
    """Return whether a file is JSON Lines and not one document, by its name and first two lines."""
    named_jsonl = format_of(path) != ".json"
    with open_text(path, encoding, row_end="\n" if named_jsonl else "}") as file:
        lines = filter(str.strip, iter(partial(file.readline, MAX_ROW + 1), ""))
        first, *second = islice(lines, 2)
    if not second or not first.endswith("\n") or not first.lstrip().startswith("{"):
        return False
    return named_jsonl or first.rstrip().endswith("}")


def read_json(path: Path, encoding: str | None = None) -> Any:
    """Parse a user's file as one JSON document. `encoding=None` detects the encoding."""
    _check_document_size(path, path.stat().st_size if path.is_file() else 0)
    with open_text(path, encoding, row_end="}") as file:
        if is_gzipped(path):  # only unpacking it tells its size
            start = file.tell()
            _check_document_size(path, file.seek(0, os.SEEK_END))
            file.seek(start)
        return parse_json(file.read(), path)


def _check_document_size(path: Path, size: int) -> None:
    if size > MAX_DOCUMENT:
        raise UserError(
            f"{path}: the limit for one JSON document is {MAX_DOCUMENT:,} bytes. Use JSON Lines."
        )


def parse_json(text: str, where: object) -> Any:
    """Parse JSON text. Raise a UserError that names `where` if it is invalid or too deep."""
    try:
        value = _loads(text)
        if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
            raise RecursionError
        return value
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the JSON is cut off" if cut_off else f"not valid JSON ({error.msg})"
        if "\n" in text or isinstance(where, Path):
            where = f"{where}, line {error.lineno}"
    except RecursionError:
        cause = f"the JSON is nested too deeply; the limit is {MAX_DEPTH} levels"
    except ValueError:
        cause = "the JSON holds a vast number"
    raise UserError(f"{where}: {cause}.")


def is_too_deep(value: Any) -> bool:
    """Return whether lists and dicts are nested more than `MAX_DEPTH` levels deep.

    A value that parses may still be too deep for the recursive code that it meets later.
    """
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_DEPTH):
        contents = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [item for items in contents for item in items if isinstance(item, _CONTAINERS)]
    return bool(level)


def _loads(text: str) -> Any:
    """Parse JSON as `json.loads` does, trying Pydantic's parser first on a short text.

    That one is quicker on a row, and saves memory by sharing the strings that rows repeat.
    Python's accepts a little more, and says better what is wrong.
    """
    if len(text) < MAX_FIELD:
        with suppress(ValueError, TypeError):
            return from_json(text)
    return json.loads(text)


def _line_rows(path: Path, encoding: str | None, bad: BadRows) -> Iterator[tuple[str, Any]]:
    """Yield the location and the value of each line of JSON Lines that is not blank."""
    file_name = str(path)
    with open_text(path, encoding) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
        for row_number, (line_number, line) in enumerate(lines, 1):
            where = f"{file_name}, row {row_number} (line {line_number})"
            try:
                yield where, parse_json(line.removesuffix("\n"), where)
            except UserError as error:
                bad.add(error)


def _document_rows(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Yield the location and the value of each row of a JSON document.

    The document is a list of rows, such a list under an object's only key, or a single row.
    """
    document = read_json(path, encoding)
    if isinstance(document, dict) and len(document) == 1:
        [(key, inner)] = document.items()
        holds_messages = key.strip().lower() in CONVERSATION_COLUMNS
        document = inner if isinstance(inner, list) and not holds_messages else document
    return locate_rows(path, document if isinstance(document, list) else [document])
