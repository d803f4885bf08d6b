"""Writing our own files atomically, and reading them back."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lever_grpo.data.tables.json_files import parse_json
from lever_grpo.data.tables.text_files import read_utf8
from lever_grpo.errors import UserError

_NO_ROOM = [*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))]


def check_version(stored: Mapping[str, Any], supported: int, where: object) -> None:
    """Raise UserError unless `stored` has a format_version that is at most `supported`."""
    version = stored.get("format_version")
    if not isinstance(version, int) or version > supported:
        raise UserError(
            f"{where} has format version {version}, and this release reads up to {supported}. "
            "Upgrade lever-grpo."
        )


def check_output(path: Path, suffixes: tuple[str, ...], overwrite: bool) -> None:
    """Raise UserError if `output=` has the wrong suffix, or exists and may not be overwritten."""
    if path.suffix not in suffixes or path.is_dir():
        raise UserError(f"output={path} must be a file that ends in {' or '.join(suffixes)}.")
    if path.exists() and not overwrite:
        raise UserError(
            f"{path} exists. Choose another output=, or replace it with overwrite=true."
        )


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file or folder to, and then move it to `path`.

    If the block fails, `path` stays as it was.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    backup = draft.with_suffix(".old")
    try:
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            flush(file)
        if draft.is_dir() and path.is_dir():
            path.rename(backup)
        draft.replace(path)
    except Exception as error:  # shutil, safetensors and tokenizers each wrap the system's error
        for cause in (text for text in _NO_ROOM if text in str(error)):
            raise UserError(f"Can't write {path}: {cause}. Nothing was replaced.") from None
        raise
    finally:
        remove(draft)
        remove(backup)


def remove_partial_files(folder: Path) -> None:
    """Delete the temporary files that `atomic_write` left in a folder when a process was killed."""
    for suffix in ("partial", "old"):
        for draft in [*folder.glob(f".*.{'[0-9a-f]' * 8}.{suffix}")]:
            remove(draft)


def flush(path: Path) -> None:
    """Force a file's content to disk. Do nothing for a folder."""
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write text to a file as UTF-8, atomically."""
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    """Write a value to a JSON file, atomically."""
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[object]) -> None:
    """Write rows to a JSON Lines file, atomically."""
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def read_jsonl(path: Path) -> list[Any]:
    """Return the rows of a JSON Lines file that we wrote. Users' files go through `tables`."""
    return [parse_json(line, path) for line in read_utf8(path).split("\n") if line]
