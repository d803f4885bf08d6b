"""Opening text files: a user's in the encoding that it has, and our own as UTF-8."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, TextIO

import chardet

from lever_grpo.data.limits import MAX_ROW
from lever_grpo.data.tables.formats import is_gzipped
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

_BLOCK = 2**20  # characters that are checked at a time
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# errors="surrogateescape" decodes each invalid byte as one of U+DC80 to U+DCFF.
_DAMAGE = re.compile("[\0\udc80-\udcff][\udc80-\udcff]*")
# Any bytes can pass for Windows-1252, but no Western text has accents as densely as this.
_NOT_WESTERN = re.compile(f"{_DAMAGE.pattern}|(?:[^\0-\x7f][À-ÿ]){{2}}")
_ADVICE = " If it is in another encoding, name that with data.encoding=NAME, such as shift_jis."
_say_once = cache(console.say)  # a file may be opened several times


@contextmanager
def open_text(
    path: Path, encoding: str | None, row_end: str = "\n", advice: str = _ADVICE
) -> Iterator[TextIO]:
    """Open a text file, positioned after any BOM, with every line ending read as a newline.

    It may be gzipped. `encoding=None` detects the encoding. The whole file is checked first, a
    block at a time, so that a vast row never reaches memory. `row_end` is the character that ends
    a row in that check, and `advice` ends the message about bytes that are not text.
    """
    try:
        found = encoding or _detect_encoding(path)
        is_western = encoding is None and found == "cp1252"
        with _open(path, "rt", encoding=found, errors="surrogateescape") as file:
            _check_text(path, file, _NOT_WESTERN if is_western else _DAMAGE, row_end, advice)
            if is_western:
                _say_once(
                    f"{path}: reading it as Windows-1252. If that is wrong, set data.encoding."
                )
            file.seek(0)
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not the name of an encoding.") from None
    except UnicodeError:  # damage that no surrogate can stand for, as in UTF-16
        raise UserError(f"{path}: the file is cut off, or not {found}.{advice}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: not a whole gzip file ({error}).") from None
    except OSError as error:
        raise UserError(f"{path}: {(error.strerror or 'unreadable').lower()}.") from None
    except MemoryError:
        raise UserError(f"{path}: there is not enough memory to read it.") from None


def read_utf8(path: Path) -> str:
    """Return the text of a file that lever-grpo wrote, which is always UTF-8."""
    with open_text(path, "utf-8", advice="") as file:
        return file.read()


def _open(path: Path, mode: str, **options: Any) -> Any:
    return gzip.open(path, mode, **options) if is_gzipped(path) else path.open(mode, **options)


def _detect_encoding(path: Path) -> str:
    """Return the encoding of the first line that is not ASCII, which the rest must have too."""
    with _open(path, "rb") as file:
        lines = iter(partial(file.readline, _BLOCK), b"")
        sample = next((line for line in lines if not line.isascii() or b"\0" in line), b"")
        if b"\0" in sample:  # a wide character, whose line ending may have up to four bytes
            sample += file.read(-len(sample) % 4)
    guess = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    return guess["encoding"] or "utf-8"


def _check_text(path: Path, file: TextIO, bad: re.Pattern[str], row_end: str, advice: str) -> None:
    """Read a file through. Raise UserError if it is empty, is not text or has too long a row."""
    line, row_length, is_blank = 1, 0, True
    while text := file.read(_BLOCK):
        if ("\0" in text or not text.isascii()) and (damage := bad.search(text)):
            line += text.count("\n", 0, damage.start())
            expected = "utf-8 or Windows-1252" if bad is _NOT_WESTERN else file.encoding
            cause = f"not valid {expected}"
            if "\0" in damage[0]:
                cause = "zero bytes; the file is damaged or is not text"
            elif damage.end() == len(text) and not file.read(1):
                cause = "the file is cut off inside a character"
            raise UserError(f"{path}, line {line}: {cause}.{advice}")
        rest_of_row, row_ended, _ = text.partition(row_end)
        if (row_length := row_length + len(rest_of_row)) > MAX_ROW:
            cause = f"a row has more than the limit of {MAX_ROW:,} characters"
            raise UserError(f"{path}, line {line}: {cause}.")
        row_length = len(text.rpartition(row_end)[2]) if row_ended else row_length
        line, is_blank = line + text.count("\n"), is_blank and not text.lstrip("\ufeff").strip()
    if is_blank:
        raise UserError(f"{path}: the file is empty.")
