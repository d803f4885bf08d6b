"""Choosing the files of a folder that hold a split, and saying which are left out."""

import re
from collections.abc import Sequence
from pathlib import Path

from lever_grpo.data.tables import formats
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "heldout", "holdout"),
}
_SPLIT_OF = {word: split for split, words in _SPLIT_WORDS.items() for word in words}
_TABLES = {*formats.TABLES, *formats.OTHER_WORKBOOKS} - {".txt"}  # a .txt is usually a note
_NAMES_SHOWN = 8


def split_named(name: str) -> str | None:
    """Return the split that the last such word in a name stands for: "val" for gsm8k_dev.jsonl."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    stems = (re.sub("(set|data)$", "", word.lower()) for word in reversed(words))
    return next(filter(None, map(_SPLIT_OF.get, stems)), None)


def tables_by_split(folder: Path) -> dict[str, list[Path]]:
    """Group a folder's tables by the split in their names. One that names none is for training.

    A folder within it counts only if it names a split and holds tables, as a DatasetDict's do.
    """
    tables: dict[str, list[Path]] = {}
    for path in _entries(folder):
        split = split_named(path.name)
        if _is_table(path) or (split and _holds_tables(path)):
            tables.setdefault(split or "train", []).append(path)
    return tables


def files_for(folder: Path, split: str) -> list[Path]:
    """Return what to read of a folder: its part for `split` if it holds several, or else all."""
    entries, by_split = _entries(folder), tables_by_split(folder)
    tables = sorted(path for paths in by_split.values() for path in paths)
    if len(by_split) < 2:
        chosen = tables
    elif chosen := by_split.get(split, []):
        others = listed([path for path in tables if path not in chosen])
        console.say(f"{folder} holds its own splits: {split} is {listed(chosen)}, not {others}.")
    else:
        raise UserError(
            f"{folder} holds its own splits, and none is {split}. Name one of: {listed(tables)}."
        )
    _warn_of_unread(folder, set(entries) - set(tables))
    held_out = [path for path in chosen if split_named(path.name) in ("val", "test")]
    if split == "train" and held_out:
        console.warn(f"{folder}: training on {listed(held_out)}, though named as held-out data.")
    return chosen


def warn_of_unread_tables(folder: Path, read: set[Path]) -> None:
    """Warn of a folder's tables that are not among the files `read`."""
    _warn_of_unread(folder, set(filter(_is_table, _entries(folder))) - read)


def _warn_of_unread(folder: Path, unread: set[Path]) -> None:
    if unread:
        console.warn(f"{folder}: no rows are read from {listed(sorted(unread))}.")


def listed(paths: Sequence[Path]) -> str:
    """Join the first few paths' names for a message, and count the rest."""
    names = ", ".join(path.name + "/" * path.is_dir() for path in paths[:_NAMES_SHOWN])
    return f"{names} and {more:,} more" if (more := len(paths) - _NAMES_SHOWN) > 0 else names


def _entries(folder: Path) -> list[Path]:
    """List a folder, without hidden files, Office's lock files and a DatasetDict's index."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder}: {(error.strerror or 'unreadable').lower()}.") from None
    return [path for path in paths if not path.name.startswith((".", "~$", "dataset_dict.json"))]


def _is_table(path: Path) -> bool:
    return formats.format_of(path) in _TABLES


def _holds_tables(path: Path) -> bool:
    return path.is_dir() and any(map(_is_table, _entries(path)))
