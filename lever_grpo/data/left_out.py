"""Warning of a column that looks like a part of the prompt, and is not in it."""

from collections.abc import Collection, Iterator
from typing import Any

from lever_grpo.data.cells import parse_cell
from lever_grpo.data.json_files import CONVERSATION_COLUMNS
from lever_grpo.data.media import COLUMNS as MEDIA_COLUMNS
from lever_grpo.data.records import Record, column_key, find_columns
from lever_grpo.data.rows import Row
from lever_grpo.runtime import console

_PROMPT_PARTS = (
    *CONVERSATION_COLUMNS,
    *("question", "query", "problem", "instruction", "input", "text"),
    *("system", "system_prompt", "history", "tools"),
    *("context", "passage", "document", "article", "choices", "options"),
    *MEDIA_COLUMNS,
    *("audio", "audios"),
)


class LeftOutColumns:
    """A check of one source's rows against their records, which warns once for each column."""

    def __init__(self, ignored: Collection[str | None] = ()) -> None:
        keys = {column_key(name) for name in ignored if name}
        self.watched = tuple(key for key in _PROMPT_PARTS if key not in keys)

    def check(
        self, record: Record, row: Row, has_messages: bool = False, has_tools: bool = False
    ) -> None:
        """Warn of each watched column whose text is not in the row's input.

        `has_messages` says that the row's prompt is a conversation, and `has_tools` that the
        row's tools have been read.
        """
        for name in find_columns(tuple(record.fields), self.watched):
            value, key = record.fields[name], column_key(name)
            if value == row.input or (row.media and key in MEDIA_COLUMNS):
                continue
            if has_messages and has_tools and key == "tools":
                continue
            value = parse_cell(value)
            if has_messages and key in CONVERSATION_COLUMNS and isinstance(value, list):
                continue
            if key == "text" and isinstance(value, str) and _ends_with_output(record, value):
                continue
            if max(_texts_in(value), key=len, default="").strip() not in row.input:
                self.watched = tuple(other for other in self.watched if other != key)
                console.warn(
                    f"{record.where}: the column {name.strip()} is left out of the prompt. If the "
                    "model should see it, join it to the prompt's own column."
                )


def _ends_with_output(record: Record, text: str) -> bool:
    """Return whether a text is Alpaca's rendering of the whole row, answer and all."""
    output = record.fields.get("output")
    return isinstance(output, str) and text.endswith(output)


def _texts_in(value: Any) -> Iterator[str]:
    """Yield each text in a cell, at any depth. Embedded bytes count as a text of their own."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif isinstance(value, str | bytes):
        yield value if isinstance(value, str) else repr(value[:40])
