"""Masks in the forms that people store them. A row keeps its own as COCO's run lengths."""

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


def read(value: Any, size: Size, folder: Path) -> np.ndarray:
    """[height, width] of booleans. Raises ValueError, with the cause."""
    if isinstance(value, dict) and "counts" in value:
        _check_size(value.get("size"), size)
        return _of_rle(value)
    if isinstance(value, dict) and "polygons" in value:  # drawn for an image of a stated size
        _check_size(value.get("size"), size)
        return of_polygons(value["polygons"], size)
    if isinstance(value, list) and not _is_grid(value):
        return of_polygons(value, size)
    mask = np.array(value) if isinstance(value, list) else _of_file(value, folder)
    _check_size(list(mask.shape), size)
    return mask != 0


def of_polygons(polygons: Sequence[Any], size: Size) -> np.ndarray:
    return decode(fill(outlines(polygons, size), size))


def outlines(polygons: Sequence[Any], size: Size) -> list[list[float]]:
    """Each is [x, y, x, y, ...] or [[x, y], ...], in pixels. Raises ValueError, with the cause."""
    try:
        corners = [
            np.array(one, dtype=float).reshape(-1, 2) for one in polygons[: MAX_POLYGONS + 1]
        ]
    except (TypeError, ValueError, OverflowError, KeyError):
        corners = [np.full((1, 2), np.nan)]
    if not all((abs(one) <= 2 * max(size)).all() for one in corners):
        raise ValueError("the mask is no list of polygons with x and y within the image")
    # pycocotools keeps every pixel of an outline in memory, several times over.
    length = sum(abs(one - np.roll(one, 1, axis=0)).max(1, initial=1).sum() for one in corners)
    if len(corners) > MAX_POLYGONS or length > MAX_OUTLINE:
        raise ValueError(
            f"the mask has more than the limit of {MAX_POLYGONS:,} polygons, "
            f"or of {MAX_OUTLINE:,} pixels along them"
        )
    return [one.ravel().tolist() for one in corners]


def fill(polygons: Sequence[list[float]], size: Size) -> Rle:
    if shapes := [one for one in polygons if len(one) >= 6]:
        return dict(coco.merge(coco.frPyObjects(shapes, *size[::-1])))
    return encode(np.zeros(size[::-1], dtype=bool))


def area(rle: Rle) -> int:
    return int(coco.area(rle))


def encode(mask: np.ndarray) -> Rle:
    counts = coco.encode(np.asfortranarray(mask, dtype=np.uint8))["counts"]
    return {"size": list(mask.shape), "counts": counts.decode()}


def decode(rle: Rle) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of NumPy 2's
        return np.ascontiguousarray(coco.decode(rle), dtype=bool)


def box_of(mask: np.ndarray) -> tuple[float, ...]:
    """In 0..1."""
    (height, width), [(rows, columns)] = mask.shape, ndimage.find_objects(mask.astype(np.uint8))
    return columns.start / width, rows.start / height, columns.stop / width, rows.stop / height


def deepest_points(mask: np.ndarray, count: int) -> list[tuple[float, ...]]:
    """In 0..1: the point furthest from the edge in each piece, for the `count` thickest."""
    depth = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    pieces, total = ndimage.label(mask)
    places = ndimage.maximum_position(depth, pieces, range(1, total + 1)) if total else []
    places = sorted(places, key=lambda place: -depth[place])[:count]
    places = [place for place in places if depth[place] >= depth[places[0]] / 2]  # no specks
    return [(float(x + 0.5) / mask.shape[1], float(y + 0.5) / mask.shape[0]) for y, x in places]


def _is_grid(rows: list[Any]) -> bool:
    """Polygons have other numbers, or unequal lengths."""
    if not all(isinstance(row, list) for row in rows) or len(set(map(len, rows))) != 1:
        return False
    try:
        return set().union(*rows) <= {0, 1, 255}
    except TypeError:  # pairs of x and y
        return False


def _of_rle(rle: Rle) -> np.ndarray:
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


def _of_file(value: Any, folder: Path) -> np.ndarray:
    path = pictures.picture_of(value, folder).path
    if path.suffix.lower() == ".npy":
        return _of_array_file(path)
    image = pictures.decode(path)
    values = np.asarray(image.convert("RGBA") if len(image.getbands()) > 1 else image)
    if values.ndim == 3:  # drawn on clear, or else on black
        values = values[..., 3] if values[..., 3].min() == 0 else values[..., :3].max(-1)
    if {*np.unique(values).tolist()} == {0, 1, 255}:  # Pascal VOC's, where 255 is a void border
        return values == 1
    return values > 127 if image.mode != "P" and values.max() == 255 else values  # soft edges


def _of_array_file(path: Path) -> np.ndarray:
    """It is mapped, so that its size is known before any of it is read."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception:  # NumPy has many errors for a damaged header
        raise ValueError(f"{path} is damaged, or holds Python objects") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{path} holds no numbers")
    return np.asarray(array).squeeze()


def _check_size(shape: Any, size: Size) -> None:
    if shape != [size[1], size[0]] or {type(side) for side in shape} != {int}:
        found = " x ".join(map(str, shape[:4][::-1])) if isinstance(shape, list) else "of no size"
        raise ValueError(f"the mask is {found}, and the image is {size[0]} x {size[1]}")
