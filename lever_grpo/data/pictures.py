"""Image files: finding, hashing and decoding them."""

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
from dataclasses import dataclass, field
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
    """A reference to an image file, which is decoded only when its pixels are needed."""

    path: Path
    key: str  # a hash of the content, so it survives a move
    negative: bool = False  # whether its colours are inverted

    kind: ClassVar = "image"

    def load(self) -> Image.Image:
        """Decode the image, upright and in RGB. Raise ValueError, with the cause, if that fails."""
        image = _as_rgb(decode(self.path))
        return ImageOps.invert(image) if self.negative else image

    def stand_in(self) -> Image.Image:
        """Return an image of the same size, to measure. A subclass may have a cheaper one."""
        return self.load()

    def inverted(self) -> "Picture":
        """Return the picture with its colours inverted, to test whether a model looks at it."""
        return Picture(self.path, f"{self.key}-", not self.negative)

    def identity(self) -> list[Any]:
        """Return JSON values that change with the image's content, and with nothing else."""
        return [self.kind, self.key]

    def size(self) -> tuple[int, int]:
        """Return the upright image's width and height, from its header."""
        with _open_image(self.path) as image:
            sideways = _orientation(image) in (5, 6, 7, 8)
            return (image.height, image.width) if sideways else image.size

    def open(self) -> Image.Image:
        """Open the image upright, in the file's own mode.

        It is decoded only when its pixels are read, or if it has to be turned.
        """
        image = Image.open(io.BytesIO(self.path.read_bytes()), formats=_safe_formats())
        return image if _orientation(image) == 1 else ImageOps.exif_transpose(image)


@dataclass(frozen=True)
class PictureInMemory(Picture):
    """An image that has no file, such as a tool's. It carries its pixels to the other ranks."""

    png: bytes = field(default=b"", compare=False, repr=False)

    @classmethod
    def of(cls, image: Image.Image) -> "PictureInMemory":
        """Keep a Pillow image. Raise ValueError if it has too many pixels."""
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"the image has more than the limit of {MAX_PIXELS:,} pixels")
        png = _as_png(image)
        return cls(Path(), hashlib.sha256(png).hexdigest()[:24], png=png)

    def load(self) -> Image.Image:
        return Image.open(io.BytesIO(self.png)).convert("RGB")


def picture_of(value: Any, folder: Path = Path()) -> Picture:
    """Make a Picture from a path, a Pillow image, or the bytes that a data set embeds."""
    if isinstance(value, Image.Image):
        value = _as_png(value)
    path = path_of(value, folder)
    return Picture(path, file_key(path))


def path_of(value: Any, folder: Path) -> Path:
    """Return the local file that a cell names, relative to `folder`, or that holds its bytes."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value
    if isinstance(value, bytes):
        return _write_to_scratch(value)
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError(f"expected a file's path, and found {str(value)[:40]!r}")
    name = str(value).strip().removeprefix("file://")
    if "://" in name:
        raise ValueError(f"{name[:80]} is an address, and only local files are read")
    path = folder / os.path.expanduser(name)  # noqa: PTH111, as Path's raises for ~name.png
    # Windows has its own slashes, and macOS its own way to spell an accent.
    slashed = name.replace("\\", "/")
    respelled = (folder / unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    return next(filter(os.path.exists, chain([path, folder / slashed], respelled)), path).absolute()


def file_key(path: Path, whole: bool = True) -> str:
    """Return a hash of a file's content. Raise ValueError if it is missing, empty or too large.

    With `whole=False`, only its two ends are read, and it may have any size: a compressed video is
    long, and its ends tell it from any other.
    """
    try:
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        if not (stat := path.stat()).st_size:
            raise ValueError(f"{path} is empty")
        if whole and stat.st_size > MAX_IMAGE_FILE:
            raise ValueError(f"{path} has more than the limit of {MAX_IMAGE_FILE:,} bytes")
        return _hash_file(path, stat.st_size, stat.st_mtime_ns, whole)
    except OSError as error:
        raise ValueError(f"can't read {path} ({error.strerror})") from None


def file_identity(path: Path) -> list[Any] | None:
    """Return a file's path, size and modification time, or None if it can't be reached.

    Embedded bytes get a new file in each process, so they are known by its name, which hashes them.
    """
    if path.parent == _scratch_folder():
        return [path.name]
    try:
        stat = path.stat()
    except OSError:
        return None
    return [str(path), stat.st_size, stat.st_mtime_ns]


@lru_cache(maxsize=1024)  # the questions about one image follow each other
def _hash_file(path: Path, size: int, modified: int, whole: bool) -> str:
    """Hash a file's size and content. `modified` only keeps the cache from going stale."""
    with path.open("rb") as file:
        hasher = hashlib.sha256(b"%d %b" % (size, file.read(_HASHED_BYTES)))
        file.seek(file.tell() if whole else max(size - _HASHED_BYTES, file.tell()))
        return hashlib.file_digest(file, lambda: hasher).hexdigest()[:24]


def decode(path: Path) -> Image.Image:
    """Decode an image file, upright and in its own mode."""
    with _open_image(path) as image:
        return ImageOps.exif_transpose(image)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image lazily. Raise ValueError if it is damaged or has too many pixels."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our limit is lower
    try:
        with Image.open(path, formats=_safe_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise ValueError(f"{path} is damaged, cut off or not an image") from None


def _orientation(image: Image.Image) -> Any:
    """Return an image's EXIF orientation, which is 1 if it is upright.

    A PNG's EXIF may follow its pixels, and Pillow would decode them all to look for it. So the
    file's bytes are searched first.
    """
    if isinstance(image, PngImagePlugin.PngImageFile) and image.fp:
        image.fp.seek(0)
        if not re.search(rb"eXIf|[tzi][ET]Xt(?:exif|Raw profile|XML:)", image.fp.read()):
            return 1
    return image.getexif().get(ExifTags.Base.Orientation, 1)


@cache
def _safe_formats() -> list[str]:
    """List Pillow's formats, except EPS, which is a program that Ghostscript would run."""
    Image.init()
    return [name for name in Image.ID if name != "EPS"]


def _as_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit RGB, with white behind any transparent pixels."""
    if image.mode.startswith(("I", "F")):  # `convert` would clip it
        image = Image.fromarray(_in_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_eight_bits(values: np.ndarray) -> np.ndarray:
    """Scale a scan by the number of bits that it uses, and signed or real values by their range."""
    if values.dtype.kind != "f" and values.min() >= 0:
        return (values >> max(int(values.max()).bit_length() - 8, 0)).astype(np.uint8)
    values = np.nan_to_num(values, posinf=0, neginf=0).astype(float)
    return (255 * (values - values.min()) / (np.ptp(values) or 1)).round().astype(np.uint8)


def _as_png(image: Image.Image) -> bytes:
    _as_rgb(ImageOps.exif_transpose(image)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def _write_to_scratch(content: bytes) -> Path:
    """Write embedded bytes to a temporary file, so that memory does not grow with the data set."""
    path = _scratch_folder() / hashlib.sha256(content).hexdigest()[:24]
    if not path.exists():
        path.write_bytes(content)
    return path


@cache
def _scratch_folder() -> Path:
    """Return this process's temporary folder, which is deleted at exit."""
    folder = tempfile.mkdtemp(prefix="lever-grpo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
