"""Opening text files: a user's in the encoding that it has, and our own as UTF-8."""

import gzip
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer import from_bytes

from lever_grpo.data.limits import MAX_ROW
from lever_grpo.data.tables.formats import is_gzipped
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

_BLOCK = 2**20  # characters that are checked at a time
_SAMPLE_BLOCK = 2**11  # bytes
_BESIDES_UTF8 = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# Matches the longest start of a sample that does not end inside a UTF-16 or UTF-32 character.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:....)*..[^\xd8-\xdb]{2}|")
# errors="surrogateescape" decodes each invalid byte as one of U+DC80 to U+DCFF.
_DAMAGE = re.compile("[\0\udc80-\udcff][\udc80-\udcff]*")
_INVALID_AFTER_ASCII = re.compile("[\0-\x7f]*[\udc80-\udcff]")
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
        encoding = encoding or _detect_encoding(path)
        with _open(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            _check_text(path, file, row_end, advice)
            file.seek(0)
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not the name of an encoding.") from None
    except UnicodeError:  # damage that no surrogate can stand for, as in UTF-16
        raise UserError(f"{path}: the file is cut off, or not {encoding}.{advice}") from None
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
    """Return a file's encoding: UTF-8, UTF-16, UTF-32 or Windows-1252.

    It is judged by a few kilobytes from where the file first holds more than ASCII. A file that
    fits none is called UTF-8, so that `_check_text` names its first bad line.
    """
    with _open(path, "rb") as file:
        blocks = iter(partial(file.read, _SAMPLE_BLOCK), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        sample += next(blocks, b"")
        sample = _WHOLE_CHARACTERS.findall(sample)[0] if file.read(1) else sample
    is_wide = b"\0" in sample[:2]
    # The library is not asked about text that starts as valid UTF-8. It ranks by how natural the
    # result looks, and takes UTF-8 with a euro sign or a no-break space for Windows-1252.
    if not is_wide and not _INVALID_AFTER_ASCII.match(sample.decode(errors="surrogateescape")):
        return "utf-8"
    max_mess = math.inf if is_wide else 0.2  # how garbled the text may look, in one whole chunk
    match = from_bytes(sample, 1, len(sample), max_mess, cp_isolation=_BESIDES_UTF8).best()
    encoding = match.encoding.replace("_", "-") if match else "utf-8"
    if encoding == "cp1252":
        _say_once(f"{path}: reading it as Windows-1252. If that is wrong, set data.encoding.")
    return encoding


def _check_text(path: Path, file: TextIO, row_end: str, advice: str) -> None:
    """Read a file through. Raise UserError if it is empty, is not text or has too long a row."""
    line, row_length, is_blank = 1, 0, True
    while text := file.read(_BLOCK):
        if ("\0" in text or not text.isascii()) and (damage := _DAMAGE.search(text)):
            line += text.count("\n", 0, damage.start())
            cause = f"not valid {file.encoding}"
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
