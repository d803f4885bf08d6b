"""Rows that hold an input and its true answers."""

import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

from lever_grpo import console
from lever_grpo.config.schema import Sources
from lever_grpo.data.media import Medium, media_of
from lever_grpo.data.pictures import Picture
from lever_grpo.data.records import BadRows, Record, column_key, missing_column
from lever_grpo.data.tables import read_table
from lever_grpo.data.vqa_files import vqa_records
from lever_grpo.errors import UserError
from lever_grpo.seeds import digest

MAX_FIELD = 1_000_000  # characters
_INPUTS = ("text", "question", "prompt", "input", "sentence", "query")
_TARGETS = ("label", "answer", "answers", "target", "category", "intent", "class")


@dataclass(frozen=True)
class Row:
    input: str
    answers: tuple[str, ...] = ()  # several when several people answered; repeats count
    task: str = "main"
    where: str = ""
    family: str = ""  # rows of one family stay on one side of a split
    media: tuple[Medium, ...] = ()

    @property
    def content(self) -> object:
        """All that matters to training."""
        return self.input, self.answers, self.task, *self.media_keys

    @property
    def media_keys(self) -> list[str]:
        return [one.key for one in self.media]

    @property
    def answer(self) -> str:
        """The one that a demonstration shows: the most common."""
        return Counter(self.answers).most_common(1)[0][0]

    @cached_property
    def key(self) -> str:
        return content_key(" ".join([self.input, *self.media_keys]))


@dataclass(frozen=True)
class Columns:
    input: str | None = None  # None looks for the usual names
    target: str | None = None
    task: str | None = None
    labelled: bool = True
    with_image: bool = False
    media_root: str | None = None


def content_key(text: str) -> str:
    """The same for inputs that differ only in case and spacing."""
    return digest(" ".join(text.casefold().split()))[:24]


def read_rows(source: Sources, split: str, columns: Columns, bad: BadRows) -> list[Row]:
    wanted = {"input": _names(columns.input, _INPUTS)}
    wanted |= {"target": _names(columns.target, _TARGETS)} if columns.labelled else {}
    wanted |= {"task": _names(columns.task, ())} if columns.task not in (None, "file") else {}
    expected = {name for names in wanted.values() for name in names}
    special = partial(vqa_records, labelled=columns.labelled, root=columns.media_root)
    rest = read_table(source, split, expected, bad, special)
    first = list(islice(rest, 32 if columns.with_image else None))  # a row may embed its image
    found = list(dict.fromkeys(name for record in first for name in record.fields))
    chosen = {role: _choose(source, role, names, found) for role, names in wanted.items()}
    return bad.convert(chain(first, rest), lambda record: _row(record, chosen, columns), source)


def _names(given: str | None, usual: Sequence[str]) -> list[str]:
    return [column_key(given)] if given else list(usual)


def _choose(source: Sources, role: str, names: list[str], found: list[str]) -> str:
    present = [name for name in names if name in map(column_key, found)]
    if not present:
        raise UserError(f"{source}: {missing_column(role, names, found)}.")
    if len(present) > 1:
        console.warn(
            f"{source}: taking {present[0]}, not {' or '.join(present[1:])}, as the {role} column. "
            f"data.{role}_column names another."
        )
    return present[0]


def _row(record: Record, chosen: dict[str, str], columns: Columns) -> Row:
    named = {k: dict(enumerate(v)).get(record.fields[k]) for k, v in record.class_names.items()}
    fields = {column_key(name): value for name, value in {**record.fields, **named}.items()}
    values = {role: fields.get(name) for role, name in chosen.items()}
    media = media_of(record.fields, record.folder(columns.media_root)) if columns.with_image else ()
    if columns.with_image and [type(one) for one in media] != [Picture]:
        raise ValueError("it needs one image, in a column named image")
    task = _text(values["task"], chosen["task"]) if "task" in chosen else record.task(columns.task)
    return Row(
        input=_text(values["input"], chosen["input"]),
        answers=_answers(values["target"], chosen["target"]) if "target" in chosen else (),
        task=task,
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
    if len(text) > MAX_FIELD:
        raise ValueError(f"{column} has {len(text):,} characters, and the limit is {MAX_FIELD:,}")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())
