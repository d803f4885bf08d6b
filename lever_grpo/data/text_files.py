"""Text as people save it: UTF-8, UTF-16 or Windows-1252, with any kind of line ending."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from lever_grpo.data.limits import MAX_ROW
from lever_grpo.errors import UserError

_BLOCK = 2**20
_MARKS = {  # UTF-32's marks begin with UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


@contextmanager
def open_text(path: Path, row_end: str = "\n") -> Iterator[TextIO]:
    """The file is checked first, a block at a time, so that a vast row never reaches memory."""
    try:
        with path.open(encoding=_checked_encoding(path, row_end), errors="replace") as file:
            yield file
    except OSError as error:
        raise UserError(f"{path}: {(error.strerror or 'unreadable').lower()}.") from None
    except MemoryError:
        raise UserError(f"{path}: there is not enough memory to read it.") from None


def _checked_encoding(path: Path, row_end: str) -> str:
    encoding = _apparent_encoding(path)
    try:
        _check(path, _blocks(path, encoding, "strict"), row_end)
        return encoding
    except UnicodeDecodeError as error:
        cut_off = bool(re.search("end of data|truncated", error.reason))
    if encoding == "utf-8" and _is_windows_text(path, cut_off):
        _check(path, _blocks(path, "cp1252", "replace"), row_end)
        return "cp1252"
    cause = "the file is cut off inside a character" if cut_off else f"not valid {encoding}"
    raise UserError(f"{path}, line {_first_damaged_line(path, encoding)}: {cause}.")


def _check(path: Path, blocks: Iterable[str], row_end: str) -> None:
    line, row, blank = 1, 0, True
    for text in blocks:
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UserError(f"{path}, line {line}: zero bytes; the file is damaged or is not text.")
        rest, ended, _ = text.partition(row_end)
        if (row := row + len(rest)) > MAX_ROW:
            raise UserError(
                f"{path}, line {line}: a row has more than the limit of {MAX_ROW:,} characters."
            )
        row = len(text.rpartition(row_end)[2]) if ended else row
        line, blank = line + text.count("\n"), blank and not text.strip()
    if blank:
        raise UserError(f"{path}: the file is empty.")


def _blocks(path: Path, encoding: str, errors: str) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            yield decoder.decode(block)
    yield decoder.decode(b"", final=True)


def _apparent_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(8)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if re.match(rb"(?:[^\0]\0){4}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){4}", start) else "utf-8"


def _is_windows_text(path: Path, cut_off: bool) -> bool:
    """Among mostly valid UTF-8 accents, a stray byte is damage and no sign of another encoding."""
    accents = invalid = 0
    for text in _blocks(path, "utf-8", "replace"):
        accents += len(text) - len(text.encode("ascii", "ignore"))
        invalid += text.count("\ufffd")
    return 2 * invalid >= accents + cut_off


def _first_damaged_line(path: Path, encoding: str) -> int:
    line = 1
    for text in _blocks(path, encoding, "replace"):
        sound, damage, _ = text.partition("\ufffd")
        line += sound.count("\n")
        if damage:
            break
    return line
