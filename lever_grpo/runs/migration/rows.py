"""Working out which rows a run of version 0.1 had in each split, with today's readers.

That version read a folder as one split, took a prompt from one column, skipped rows that are read
today, and counted each repeat of a question. The run's data fingerprint confirms the result.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lever_grpo.config.schema import Config, Data
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.media import COLUMNS as MEDIA_COLUMNS
from lever_grpo.data.media import as_list
from lever_grpo.data.records import BadRows, Record, column_key
from lever_grpo.data.splits import R, ShuffledRows, Splits, make_splits
from lever_grpo.data.tables.sources import SpecialReader, read_table
from lever_grpo.runtime import console
from lever_grpo.tasks.math_answers import true_answer

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_PROMPT_COLUMNS = ("prompt", "messages", "question", "text", "input")


def read_splits(
    config: Config,
    read: Callable[[Data], dict[str, list[R]]],
    special: SpecialReader = lambda path: None,
) -> Splits[R]:
    """Split the rows that `read` gives, in the way of the version that began the run."""
    data = data_settings(config, special)
    rows = read(data)
    if config.migrated_from is None:
        return make_splits(rows["train"], rows.get("val"), rows.get("test"), data)
    kind = getattr(data, "kind", None)
    skipped = set()
    if kind == "custom" and data.skip_bad_rows:
        skipped = {record.where for record in _records(data) if _was_skipped(record)}
    for split, read_today in rows.items():
        kept = [x for x in read_today if x.where not in skipped and _was_gradable(x, kind)]
        rows[split] = list(map(_with_one_reply, kept))
    splits = make_splits(rows["train"], rows.get("val"), rows.get("test"), data, _RowsAsQuestions)
    if len({row.key for row in splits.test}) < len(splits.test):
        console.warn("This run counts repeated test rows, so its intervals are too narrow.")
    return splits


def data_settings(config: Config, special: SpecialReader) -> Data:
    """Return the settings under which today's readers take the run's own files and column."""
    data = config.data
    if config.migrated_from is None:
        return data
    sources = {split: getattr(data, split) for split in ("train", "val", "test")}
    data = data.model_copy(update={split: _files(x, special) for split, x in sources.items()})
    if getattr(data, "kind", None) != "custom" or data.input_column or not data.train:
        return data
    columns = list(map(column_key, next(_records(data)).fields))
    prompt = next((name for name in _PROMPT_COLUMNS if name in columns), None)
    return data.model_copy(update={"input_column": prompt if "instruction" in columns else None})


class _RowsAsQuestions(ShuffledRows[R]):
    def questions(self) -> np.ndarray:
        return self.order


def _files(sources: Any, special: SpecialReader) -> Any:
    """Put a list of its tables in the place of each folder of them."""
    if not isinstance(sources, str | list):
        return sources
    files: list[str] = []
    for source in [sources] if isinstance(sources, str) else sources:
        folder = Path(source).expanduser()
        tables = [str(x) for x in sorted(folder.glob("[!.~]*")) if x.suffix.lower() in _TABLES]
        files += tables if tables and special(folder) is None else [source]
    return files


def _records(data: Data) -> Iterator[Record]:
    for split in ("train", "val", "test"):
        sources = getattr(data, split)
        if isinstance(sources, list):
            bad = BadRows(data.skip_bad_rows)
            yield from read_table(sources, split, _PROMPT_COLUMNS, bad, encoding=data.encoding)


def _was_skipped(record: Record) -> bool:
    """Say whether a row has a message without content, several replies or an object for a file."""
    cells = {column_key(name): as_list(value) for name, value in record.fields.items()}
    messages = [x for name in (*_PROMPT_COLUMNS, "completion") for x in cells.get(name, ())]
    media = [x for name in MEDIA_COLUMNS for x in cells.get(name, ())]
    return (
        any(isinstance(x, dict) and x.get("content") is None for x in messages)
        or len(cells.get("completion", ())) > 1
        or any(isinstance(x, dict) and x.keys() & {"image", "video"} for x in media)
    )


def _was_gradable(row: Any, kind: str | None) -> bool:
    return kind != "math" or getattr(true_answer(row.columns["answer"])[0], "is_rational", False)


def _with_one_reply(row: R) -> R:
    """Leave a chat row its last reply as the only target, and no tools."""
    return replace(row, dialogue=None, tools=()) if isinstance(row, ChatRow) else row
