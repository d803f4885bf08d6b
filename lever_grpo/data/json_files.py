"""JSON documents and JSON Lines, whatever the file's name says."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from lever_grpo.data.limits import MAX_DEPTH, MAX_DOCUMENT, MAX_FIELD, MAX_ROW
from lever_grpo.data.records import BadRows, Record, numbered
from lever_grpo.data.text_files import open_text
from lever_grpo.errors import UserError

_NESTED = (dict, list)
_OF_MESSAGES = ("prompt", "messages", "conversations")


def json_records(path: Path, bad: BadRows) -> Iterator[Record]:
    rows = _lines(path, bad) if has_a_row_a_line(path) else numbered(path, _rows(read_json(path)))
    for where, row in rows:
        if isinstance(row, dict):
            yield Record(where, row, file=path)
        else:
            bad.add(f"{where}: a row must be a JSON object, and this is a {type(row).__name__}.")


def has_a_row_a_line(path: Path) -> bool:
    says_so = path.suffix.lower() != ".json"
    with open_text(path, row_end="\n" if says_so else "}") as file:
        lines = filter(str.strip, iter(partial(file.readline, MAX_ROW + 1), ""))
        first, *second = islice(lines, 2)
    if not second or not first.endswith("\n") or not first.lstrip().startswith("{"):
        return False
    return says_so or first.rstrip().endswith("}")


def read_json(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_DOCUMENT:
        raise UserError(
            f"{path}: the limit for one JSON document is {MAX_DOCUMENT:,} bytes. Use JSON Lines."
        )
    with open_text(path, row_end="}") as file:
        return parse_json(file.read(), path)


def parse_json(text: str, where: object) -> Any:
    try:
        value = _loads(text)
        if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
            raise RecursionError
        return value
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the JSON is cut off" if cut_off else f"not valid JSON ({error.msg})"
        line = f", line {error.lineno}" if "\n" in text or isinstance(where, Path) else ""
        raise UserError(f"{where}{line}: {cause}.") from None
    except RecursionError:
        raise UserError(
            f"{where}: the JSON is nested too deeply; the limit is {MAX_DEPTH} levels."
        ) from None
    except ValueError:
        raise UserError(f"{where}: the JSON holds a vast number.") from None


def is_too_deep(value: Any) -> bool:
    """What parses may still be too deep for the recursive code that it meets later."""
    level = [value] if isinstance(value, _NESTED) else []
    for _ in range(MAX_DEPTH):
        inside = (one.values() if isinstance(one, dict) else one for one in level)
        if not (level := [one for own in inside for one in own if isinstance(one, _NESTED)]):
            return False
    return True


def _loads(text: str) -> Any:
    """Pydantic's parser is the quicker on a row, and shares the strings that rows repeat."""
    if len(text) < MAX_FIELD:
        try:
            return from_json(text)
        except (ValueError, TypeError):
            pass  # Python's takes a little more, and says better what is wrong
    return json.loads(text)


def _lines(path: Path, bad: BadRows) -> Iterator[tuple[str, Any]]:
    name = str(path)
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
        for row, (number, line) in enumerate(lines, 1):
            where = f"{name}, row {row} (line {number})"
            try:
                yield where, parse_json(line.removesuffix("\n"), where)
            except UserError as error:
                bad.add(error)


def _rows(document: Any) -> list[Any]:
    """A list of rows, a list under a wrapper's only key, or a single row."""
    if isinstance(document, dict) and len(document) == 1:
        [(key, inner)] = document.items()
        is_wrapper = isinstance(inner, list) and key.strip().lower() not in _OF_MESSAGES
        document = inner if is_wrapper else document
    return document if isinstance(document, list) else [document]
