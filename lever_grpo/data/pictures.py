"""An image file. It is decoded only when its pixels are needed."""

import atexit
import hashlib
import io
import os
import re
import shutil
import tempfile
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from lever_grpo.data.limits import MAX_IMAGE_FILE, MAX_PIXELS

_HASHED_BYTES = 2**19  # from each end of a file


@dataclass(frozen=True)
class Picture:
    path: Path
    key: str  # follows from the content, so it survives a move
    negative: bool = False  # other pixels of the same size, to see whether a model looks at them

    kind: ClassVar = "image"

    def load(self) -> Image.Image:
        """Upright and in RGB. Raises ValueError, with the cause."""
        image = _as_rgb(decode(self.path))
        return ImageOps.invert(image) if self.negative else image

    def inverted(self) -> "Picture":
        return Picture(self.path, f"{self.key}-", not self.negative)

    def size(self) -> tuple[int, int]:
        """Upright, from its header."""
        with _opened(self.path) as image:
            sideways = _orientation(image) in (5, 6, 7, 8)
            return (image.height, image.width) if sideways else image.size

    def open(self) -> Image.Image:
        """Upright. It is decoded only when its pixels are read, or if it has to be turned."""
        image = Image.open(io.BytesIO(self.path.read_bytes()), formats=_formats())
        return image if _orientation(image) == 1 else ImageOps.exif_transpose(image)


def picture_of(value: Any, folder: Path = Path()) -> Picture:
    """From a path, a Pillow image, or the bytes that Parquet files and data sets embed."""
    if isinstance(value, Image.Image):
        _as_rgb(ImageOps.exif_transpose(value)).save(buffer := io.BytesIO(), "png")
        value = buffer.getvalue()
    path = path_of(value, folder)
    return Picture(path, file_key(path))


def path_of(value: Any, folder: Path) -> Path:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return _set_aside(value)
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError(f"expected a file's path, and found {str(value)[:40]!r}")
    name = str(value).strip().removeprefix("file://")
    if "://" in name:
        raise ValueError(f"{name[:80]} is an address, and only local files are read")
    path = folder / os.path.expanduser(name)  # noqa: PTH111, as Path's raises for ~name.png
    # Windows has its own slashes, and macOS its own way to spell an accent.
    slashed = name.replace("\\", "/")
    others = (folder / unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    return next(filter(os.path.exists, chain([path, folder / slashed], others)), path).absolute()


def file_key(path: Path, whole: bool = True) -> str:
    """A compressed video is long, and its two ends tell it from any other."""
    try:
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        if not (found := path.stat()).st_size:
            raise ValueError(f"{path} is empty")
        if whole and found.st_size > MAX_IMAGE_FILE:
            raise ValueError(f"{path} has more than the limit of {MAX_IMAGE_FILE:,} bytes")
        return _hash(path, found.st_size, found.st_mtime_ns, whole)
    except OSError as error:
        raise ValueError(f"can't read {path} ({error.strerror})") from None


@lru_cache(maxsize=1024)  # the questions about one image follow each other
def _hash(path: Path, size: int, modified: int, whole: bool) -> str:
    with path.open("rb") as file:
        found = hashlib.sha256(b"%d %b" % (size, file.read(_HASHED_BYTES)))
        file.seek(file.tell() if whole else max(size - _HASHED_BYTES, file.tell()))
        return hashlib.file_digest(file, lambda: found).hexdigest()[:24]


def decode(path: Path) -> Image.Image:
    """Upright, in the file's own mode."""
    with _opened(path) as image:
        return ImageOps.exif_transpose(image)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our limit is lower
    try:
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise ValueError(f"{path} is damaged, cut off or not an image") from None


def _orientation(image: Image.Image) -> Any:
    """A PNG's EXIF may follow its pixels, so Pillow would decode them all to look for it."""
    if isinstance(image, PngImagePlugin.PngImageFile) and not _mentions_exif(image):
        return 1
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _mentions_exif(png: Any) -> bool:
    png.fp.seek(0)
    return bool(re.search(rb"eXIf|[tzi][ET]Xt(?:exif|Raw profile|XML:)", png.fp.read()))


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name != "EPS"]  # which is a program, for Ghostscript


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") and np.asarray(image).max() > 255:  # `convert` would clip it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _set_aside(content: bytes) -> Path:
    """On disk, so that memory does not grow with the data set."""
    path = _scratch() / hashlib.sha256(content).hexdigest()[:24]
    if not path.exists():
        path.write_bytes(content)
    return path


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="lever-grpo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
