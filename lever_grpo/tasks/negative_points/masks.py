"""Reading masks in the forms that people store them, and finding their boxes and points.

A row keeps its mask in COCO's run-length encoding (RLE).
"""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco
from scipy import ndimage

from lever_grpo.data import pictures
from lever_grpo.data.limits import MAX_OUTLINE, MAX_POLYGONS

Rle = dict[str, Any]
Size = tuple[int, int]  # width and height
_VOID = 255


def read(value: Any, size: Size, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read a mask and its void pixels as booleans [height, width].

    It is an RLE, polygons, a grid of pixels or a file, and must have this `size`. Raises
    ValueError, with the cause.
    """
    if isinstance(value, dict) and "counts" in value:
        _check_size(value.get("size"), size)
        labels = _read_rle(value)
    elif isinstance(value, dict) and "polygons" in value:  # drawn for an image of a stated size
        _check_size(value.get("size"), size)
        labels = decode(rasterise(parse_polygons(value["polygons"], size), size))
    elif isinstance(value, list) and not _is_pixel_grid(value):
        labels = decode(rasterise(parse_polygons(value, size), size))
    else:
        labels = np.array(value) if isinstance(value, list) else _read_file(value, folder)
        _check_size(list(labels.shape), size)
    # In PASCAL VOC's and Cityscapes' masks, 255 beside any class is void.
    is_object = (labels != 0) & (labels != _VOID)
    return (is_object, labels == _VOID) if is_object.any() else (labels != 0, is_object)


def parse_polygons(polygons: Sequence[Any], size: Size) -> list[list[float]]:
    """Check polygons against the image and the limits, and return each as [x, y, x, y, ...].

    Each comes in that form or as [[x, y], ...], in pixels. Raises ValueError, with the cause.
    """
    try:
        polygons = polygons[: MAX_POLYGONS + 1]
        corners = [np.array(polygon, dtype=float).reshape(-1, 2) for polygon in polygons]
    except (TypeError, ValueError, OverflowError, KeyError):
        corners = [np.full((1, 2), np.nan)]
    if not all((abs(polygon) <= 2 * max(size)).all() for polygon in corners):
        raise ValueError("the mask is no list of polygons with x and y within the image")
    # pycocotools keeps every pixel of an outline in memory, several times over.
    edges = (abs(polygon - np.roll(polygon, 1, axis=0)) for polygon in corners)
    length = sum(offsets.max(1, initial=1).sum() for offsets in edges)
    if len(corners) > MAX_POLYGONS or length > MAX_OUTLINE:
        raise ValueError(
            f"the mask has more than the limit of {MAX_POLYGONS:,} polygons, "
            f"or of {MAX_OUTLINE:,} pixels along them"
        )
    return [polygon.ravel().tolist() for polygon in corners]


def rasterise(polygons: Sequence[list[float]], size: Size) -> Rle:
    """Return the RLE of the area that the polygons cover together."""
    if shapes := [polygon for polygon in polygons if len(polygon) >= 6]:
        return dict(coco.merge(coco.frPyObjects(shapes, *size[::-1])))
    return encode(np.zeros(size[::-1], dtype=bool))


def area(rle: Rle) -> int:
    """Return the number of pixels in an RLE mask."""
    return int(coco.area(rle))


def encode(mask: np.ndarray) -> Rle:
    """Convert booleans [height, width] to an RLE that can be stored as JSON."""
    counts = coco.encode(np.asfortranarray(mask, dtype=np.uint8))["counts"]
    return {"size": list(mask.shape), "counts": counts.decode()}


def decode(rle: Rle) -> np.ndarray:
    """Convert an RLE to booleans [height, width]."""
    with warnings.catch_warnings(
        action="ignore", category=DeprecationWarning
    ):  # NumPy 2 warns here
        return np.ascontiguousarray(coco.decode(rle), dtype=bool)


def bounding_box(mask: np.ndarray) -> tuple[float, ...]:
    """Return a mask's left, top, right and bottom edges, in 0..1 of the image."""
    (height, width), [(rows, columns)] = mask.shape, ndimage.find_objects(mask.astype(np.uint8))
    return columns.start / width, rows.start / height, columns.stop / width, rows.stop / height


def deepest_points(mask: np.ndarray, count: int) -> list[tuple[float, ...]]:
    """Return the point furthest from the edge in each of the mask's `count` thickest regions.

    Points are (x, y) in 0..1. Regions less than half as thick as the thickest are left out.
    """
    depth = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    regions, total = ndimage.label(mask)
    peaks = ndimage.maximum_position(depth, regions, range(1, total + 1)) if total else []
    peaks = sorted(peaks, key=lambda peak: -depth[peak])[:count]
    peaks = [peak for peak in peaks if depth[peak] >= depth[peaks[0]] / 2]  # drop the specks
    return [(float(x + 0.5) / mask.shape[1], float(y + 0.5) / mask.shape[0]) for y, x in peaks]


def _is_pixel_grid(rows: list[Any]) -> bool:
    """Return whether a nested list is a grid of pixel values, and not a list of polygons.

    Polygons have numbers other than 0, 1 and 255, or unequal lengths.
    """
    if not all(isinstance(row, list) for row in rows) or len(set(map(len, rows))) != 1:
        return False
    try:
        return set().union(*rows) <= {0, 1, 255}
    except TypeError:  # a polygon given as [x, y] pairs
        return False


def _read_rle(rle: Rle) -> np.ndarray:
    """Decode a user's RLE, raising ValueError unless its runs add up to its size."""
    counts, (height, width) = rle["counts"], rle["size"]
    try:
        if isinstance(counts, list):
            if sum(counts) != height * width or min(counts) < 0:
                raise ValueError
            return decode(coco.frPyObjects(rle, height, width))
        mask = decode(rle)
        if encode(mask)["counts"] != (counts if isinstance(counts, str) else counts.decode()):
            raise ValueError  # runs that end early decode without complaint
        return mask
    except (TypeError, ValueError, OverflowError, AttributeError):
        raise ValueError("the mask's run lengths don't add up to its size") from None


def _read_file(value: Any, folder: Path) -> np.ndarray:
    """Read a mask [height, width] from an image or `.npy` file. The background is 0."""
    path = pictures.picture_of(value, folder).path
    if path.suffix.lower() == ".npy":
        return _read_npy(path)
    image = pictures.decode(path)
    values = np.asarray(image.convert("RGBA") if len(image.getbands()) > 1 else image)
    if values.ndim == 3:  # the background is transparent, or else black
        values = values[..., 3] if values[..., 3].min() == 0 else values[..., :3].max(-1)
    greys = set(np.unique(values).tolist()) - {0, _VOID}
    is_one_class = image.mode == "L" and len(greys) == 1 and max(greys) < 128
    has_soft_edges = image.mode != "P" and values.max() == 255 and not is_one_class
    return values > 127 if has_soft_edges else values


def _read_npy(path: Path) -> np.ndarray:
    """Open a `.npy` file of numbers as a memory map, so its size is known before it is read."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception:  # NumPy has many errors for a damaged header
        raise ValueError(f"{path} is damaged, or holds Python objects") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{path} holds no numbers")
    return np.asarray(array).squeeze()


def _check_size(shape: Any, size: Size) -> None:
    """Raise ValueError unless a mask's [height, width] `shape` matches the image's `size`."""
    if shape != [size[1], size[0]] or {type(side) for side in shape} != {int}:
        actual = " x ".join(map(str, shape[:4][::-1])) if isinstance(shape, list) else "of no size"
        raise ValueError(f"the mask is {actual}, and the image is {size[0]} x {size[1]}")
