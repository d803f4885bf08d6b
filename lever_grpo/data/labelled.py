"""The selector's rows: an input and its true answers."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from lever_grpo.config.schema import Sources
from lever_grpo.data.cells import warn_of_a_list
from lever_grpo.data.media import media_of
from lever_grpo.data.pictures import Picture
from lever_grpo.data.records import (
    BadRows,
    Record,
    column_key,
    find_columns,
    missing_column,
    wanted_names,
)
from lever_grpo.data.rows import Row, checked_text
from lever_grpo.data.tables import read_table
from lever_grpo.data.vqa_files import vqa_records
from lever_grpo.runtime import console

_INPUTS = ("text", "question", "prompt", "input", "sentence", "query")
_TARGETS = ("label", "answer", "answers", "target", "category", "intent", "class")


@dataclass(frozen=True)
class Columns:
    input: str | None = None  # None looks for the usual names
    target: str | None = None
    task: str | None = None
    labelled: bool = True
    with_image: bool = False
    media_root: str | None = None


def read_rows(source: Sources, split: str, columns: Columns, bad: BadRows) -> list[Row]:
    reader = _Reader(columns)
    special = partial(vqa_records, labelled=columns.labelled, root=columns.media_root)
    records = read_table(source, split, reader.expected, bad, special)
    rows = bad.convert(reader.following(records), reader.row, source)
    if rows[0].answers:
        warn_of_a_list(rows[0].answers[0], rows[0].where)
    return rows


class _Reader:
    """Columns are chosen for a whole file: a row that lacks one must not fall back on another."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.roles: dict[str, tuple[str | None, tuple[str, ...]]] = {
            "input": (columns.input, _INPUTS)
        }
        if columns.labelled:
            self.roles["target"] = (columns.target, _TARGETS)
        if columns.task not in (None, "file"):
            self.roles["task"] = (columns.task, ())
        self.expected = {name for own in self.roles.values() for name in wanted_names(*own)}
        self.fields: tuple[str, ...] = ()  # of the present file
        self.chosen: dict[str, str] = {}

    def following(self, records: Iterator[Record]) -> Iterator[Record]:
        """The same records. The choice of columns follows the file that each is from."""
        for file, own in groupby(records, lambda record: record.file):
            first = list(islice(own, 32 if self.columns.with_image else None))  # they may embed it
            self.fields = tuple(dict.fromkeys(name for record in first for name in record.fields))
            self.chosen = {role: self._choose(file, role) for role in self.roles}
            yield from chain(first, own)  # noqa: B031

    def _choose(self, file: Path, role: str) -> str:
        found = list(map(column_key, find_columns(self.fields, *self.roles[role])))
        if (earlier := self.chosen.get(role, "")) in found:
            return earlier
        if len(found) > 1:
            console.warn(
                f"{file if file.name else 'The data set'}: taking {found[0]}, not "
                f"{' or '.join(found[1:])}, as the {role} column. data.{role}_column names another."
            )
        return found[0] if found else ""

    def row(self, record: Record) -> Row:
        columns, chosen = self.columns, self.chosen
        for role in (role for role, name in chosen.items() if not name):
            raise missing_column(self.fields, *self.roles[role], role)
        named = {k: dict(enumerate(v)).get(record.fields[k]) for k, v in record.class_names.items()}
        fields = {column_key(name): value for name, value in {**record.fields, **named}.items()}
        found = {role: (fields.get(name), name) for role, name in chosen.items()}
        media = media_of(record, columns.media_root) if columns.with_image else ()
        if columns.with_image and [type(one) for one in media] != [Picture]:
            raise ValueError("it needs one image, in a column named image")
        return Row(
            input=_text(*found["input"]),
            answers=_answers(*found["target"]) if "target" in found else (),
            task=_text(*found["task"]) if "task" in found else record.task(columns.task),
            where=record.where,
            family=media[0].key if media else "",
            media=media,
        )


def _answers(value: Any, column: str) -> tuple[str, ...]:
    """One answer, a list of them, or VQA's list of {"answer": ...}. Each is put on one line."""
    items = (value or [None]) if isinstance(value, list) else [value]
    texts = [item.get("answer", item) if isinstance(item, dict) else item for item in items]
    return tuple(" ".join(_text(text, column).split()) for text in texts)


def _text(value: Any, column: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise ValueError(f"{column} must be text, and is a {type(value).__name__}")
    text = json.dumps(value) if isinstance(value, bool) else str(value).strip()
    if value is None or value != value or not text:  # Parquet writes NaN for a missing number
        raise ValueError(f"{column} is empty")
    return unicodedata.normalize("NFC", checked_text(text, column))
