"""Reading the selector's rows, each an input with its true answers."""

import json
import unicodedata
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from lever_grpo.config.schema import Data, Sources
from lever_grpo.data.media import COLUMNS as MEDIA_COLUMNS
from lever_grpo.data.media import media_of
from lever_grpo.data.pictures import Picture
from lever_grpo.data.prompt_columns import PASSAGES, with_columns
from lever_grpo.data.records import BadRows, Record, column_key, missing_column, wanted_names
from lever_grpo.data.rows import Row, checked_text
from lever_grpo.data.tables.cells import warn_if_list
from lever_grpo.data.tables.sources import read_table
from lever_grpo.runtime import console
from lever_grpo.selector.data.vqa_files import vqa_records

_INPUTS = ("text", "question", "prompt", "input", "sentence", "query")
_TARGETS = ("label", "answer", "answers", "target", "category", "intent", "class")


def read_rows(
    source: Sources, split: str, data: Data, labelled: bool = True, with_image: bool = False
) -> list[Row]:
    """Read all of a source's rows for the selector. `split` applies to one that has several."""
    builder, bad = _RowBuilder(data, labelled, with_image), BadRows(data.skip_bad_rows)
    read_vqa = partial(vqa_records, labelled, data.media_root, data.encoding)
    records = read_table(source, split, builder.expected, bad, read_vqa, data.encoding)
    rows = bad.convert(builder.track_files(records), builder.build, source)
    if rows[0].answers:
        warn_if_list(rows[0].answers[0], rows[0].where)
    return rows


class _RowBuilder:
    """A converter of records to rows, which chooses the input, target and task columns.

    Columns are chosen for a whole file: a row that lacks one must not fall back on another.
    """

    def __init__(self, data: Data, labelled: bool, with_image: bool) -> None:
        self.data, self.with_image = data, with_image
        self.task_column = data.task_column if labelled else None
        # Each role's possible column names, the likeliest first.
        self.names = {"input": wanted_names(data.input_column, _INPUTS)}
        if labelled:
            self.names["target"] = wanted_names(data.target_column, _TARGETS)
        if self.task_column not in (None, "file"):
            self.names["task"] = wanted_names(self.task_column, ())
        self.expected = set(chain(*self.names.values()))
        self.fields: tuple[str, ...] = ()  # of the present file
        self.chosen: dict[str, str] = {}  # its column for each role

    def track_files(self, records: Iterator[Record]) -> Iterator[Record]:
        """Yield the records unchanged, choosing the columns anew at the start of each file."""
        for file, file_records in groupby(records, lambda record: record.file):
            # Records may embed their images, so only a few of those are read ahead.
            ahead = list(islice(file_records, 32 if self.with_image else None))
            self.fields = tuple(dict.fromkeys(name for record in ahead for name in record.fields))
            self.chosen = {role: self._choose_column(file, role) for role in self.names}
            yield from chain(ahead, file_records)  # noqa: B031

    def _choose_column(self, file: Path, role: str) -> str:
        """Return the key of the present file's column for a role, or "" if it has none.

        The previous file's choice is kept if it can be. A choice among several gets a warning.
        """
        present = [name for name in self.names[role] if name in map(column_key, self.fields)]
        if (earlier := self.chosen.get(role, "")) in present:
            return earlier
        best, *others = present or [""]
        if others:
            console.warn(
                f"{file if file.name else 'The data set'}: taking {best}, not "
                f"{' or '.join(others)}, as the {role} column. data.{role}_column names another."
            )
        return best

    def build(self, record: Record) -> Row:
        """Convert a record of the present file to a row. Raise ValueError if it is a bad row."""
        for role in (role for role, name in self.chosen.items() if not name):
            raise missing_column(self.fields, None, self.names[role], role)
        fields = {column_key(name): value for name, value in record.fields.items()}
        for name, class_names in record.class_names.items():
            fields[column_key(name)] = dict(enumerate(class_names)).get(record.fields[name])
        cells = {role: (fields.get(name), name) for role, name in self.chosen.items()}
        media = media_of(record, self.data) if self.with_image else ()
        if self.with_image and list(map(type, media)) != [Picture]:
            raise ValueError("it needs one image, in a column named image")
        text = _cell_text(*cells["input"])
        joined = with_columns(text, record, self.data.prompt_columns, PASSAGES)
        if not isinstance(joined.prompt, str):
            raise ValueError("a selector's row has no place for a system message")
        read = (*self.chosen.values(), *(MEDIA_COLUMNS if media else ()))
        return Row(
            input=checked_text(joined.prompt, "its input"),
            answers=_parse_answers(*cells["target"]) if "target" in cells else (),
            task=_cell_text(*cells["task"]) if "task" in cells else record.task(self.task_column),
            where=record.where,
            family=media[0].key if media else "",
            media=media,
            columns={name: value for name, value in fields.items() if name not in read},
            joined=tuple(map(column_key, joined.columns)),
            written=None if "target" in cells else record.fields,
        )


def _parse_answers(value: Any, column: str) -> tuple[str, ...]:
    """Return a cell's answers, each on one line.

    The cell holds one answer, a list of them, or VQA's list of {"answer": ...}.
    """
    items = (value or [None]) if isinstance(value, list) else [value]
    texts = [item.get("answer", item) if isinstance(item, dict) else item for item in items]
    return tuple(" ".join(_cell_text(text, column).split()) for text in texts)


def _cell_text(value: Any, column: str) -> str:
    """Return a cell as stripped, NFC-normalised text. Raise ValueError if it holds none."""
    if isinstance(value, dict | list | bytes):
        raise ValueError(f"{column} must be text, and is a {type(value).__name__}")
    text = json.dumps(value) if isinstance(value, bool) else str(value).strip()
    if value is None or value != value or not text:  # Parquet writes NaN for a missing number
        raise ValueError(f"{column} is empty")
    return unicodedata.normalize("NFC", checked_text(text, column))
