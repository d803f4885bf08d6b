"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lever_grpo.errors import UserError

_MARKS = {  # UTF-32's marks begin with UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or Windows-1252, with any kind of line ending turned into a line feed."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {(error.strerror or 'unreadable').lower()}.") from None
    text = re.sub(r"\r\n?", "\n", _decode(path, raw))
    if not text.strip():
        raise UserError(f"{path}: the file is empty.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: zero bytes; the file is damaged or is not text.")
    return text


def _decode(path: Path, raw: bytes) -> str:
    encoding = _encoding(raw)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        cut_off = error.end >= len(raw) - 3 and re.search("end of data|truncated", error.reason)
        # Among mostly valid UTF-8 accents, a stray byte is damage and no sign of another encoding.
        accents = re.findall(r"[^\0-\x7f]", raw.decode("utf-8", "replace"))
        if encoding == "utf-8" and 2 * accents.count("\ufffd") >= len(accents) + bool(cut_off):
            return raw.decode("cp1252", "replace")
        line = raw[: error.start].decode(encoding, "ignore").count("\n") + 1
        cause = "the file is cut off inside a character" if cut_off else f"not valid {encoding}"
        raise UserError(f"{path}, line {line}: {cause}.") from None


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    if re.match(rb"(?:[^\0]\0){4}", raw):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){4}", raw) else "utf-8"


def parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the JSON is cut off" if cut_off else f"not valid JSON ({error.msg})"
        line = f", line {error.lineno}" if "\n" in text or isinstance(where, Path) else ""
        raise UserError(f"{where}{line}: {cause}.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{where}: the JSON is nested too deeply or holds a vast number.") from None


def check_version(stored: Mapping[str, Any], known: int, where: object) -> None:
    version = stored.get("format_version")
    if not isinstance(version, int) or version > known:
        raise UserError(
            f"{where} has format version {version}, and this release reads up to {known}. "
            "Upgrade lever-grpo."
        )


def check_output(path: Path, suffixes: tuple[str, ...], overwrite: bool) -> None:
    if path.suffix not in suffixes or path.is_dir():
        raise UserError(f"output={path} must be a file that ends in {' or '.join(suffixes)}.")
    if path.exists() and not overwrite:
        raise UserError(
            f"{path} exists. Choose another output=, or replace it with overwrite=true."
        )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path for a new file or folder, which takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    old = draft.with_suffix(".old")
    try:
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            flush(file)
        if draft.is_dir() and path.is_dir():
            path.rename(old)
        draft.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(
                f"Can't write {path}: {error.strerror}. Nothing was replaced."
            ) from None
        raise
    finally:
        remove(draft)
        remove(old)


def remove_drafts(folder: Path) -> None:
    """Those of `replacing` that a killed process has left."""
    for suffix in ("partial", "old"):
        for draft in [*folder.glob(f".*.{'[0-9a-f]' * 8}.{suffix}")]:
            remove(draft)


def flush(path: Path) -> None:
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[object]) -> None:
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def read_jsonl(path: Path) -> list[Any]:
    """For files that we wrote. Users' files go through `tables`."""
    return [parse_json(line, path) for line in read_text(path).split("\n") if line]
