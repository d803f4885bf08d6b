"""Drawing shapes on a plain background for the recipes' sample data, and caching the files."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from lever_grpo.core.seeds import random_for
from lever_grpo.data.files import atomic_write, write_json
from lever_grpo.data.tables.json_files import read_json

Rows = dict[str, list[dict[str, Any]]]  # by split
Box = tuple[float, float, float, float]  # left, top, right, bottom, in 0..1 of the image's side
SIDE = 256  # of a drawn image, in pixels
COLOURS = {
    "red": (215, 45, 40),
    "blue": (40, 85, 210),
    "green": (40, 160, 70),
    "yellow": (240, 205, 40),
}
SHAPES = ("circle", "square", "triangle")


def cached_sample_data(
    cache_dir: str, name: str, draw: Callable[[Path, np.random.Generator], Rows], seed: int
) -> Rows:
    """Return generated rows by split, calling `draw` only if they are not yet in `cache_dir`.

    `draw` writes media into a folder, and returns rows that name them. The cache is keyed by `name`
    and `seed`, so change the name whenever the drawing changes.
    """
    folder = Path(cache_dir).expanduser().absolute() / "sample_data" / f"{name}.seed{seed}"
    if not folder.is_dir():
        with contextlib.suppress(FileExistsError), atomic_write(folder) as tmp:
            tmp.mkdir()
            write_json(tmp / "rows.json", draw(tmp, random_for(seed, name)))
            if folder.exists():  # another run drew it first, and may be reading it
                raise FileExistsError
    rows: Rows = read_json(folder / "rows.json", "utf-8")
    for row in (row for split in rows.values() for row in split):
        row |= {key: str(folder / row[key]) for key in ("image", "video", "mask") if key in row}
    return rows


def random_background(rng: np.random.Generator) -> Image.Image:
    """Return a square background image of a random light grey."""
    shade = rng.integers(205, 240) + rng.integers(-8, 9, size=3)
    return Image.new("RGB", (SIDE, SIDE), tuple(shade.tolist()))


def draw_shape(image: Image.Image, shape: str, box: Box, fill: Any) -> None:
    """Draw a filled circle, square or triangle on the image, within `box`."""
    pen, (left, top, right, bottom) = ImageDraw.Draw(image), (SIDE * edge for edge in box)
    if shape == "triangle":
        pen.polygon([((left + right) / 2, top), (right, bottom), (left, bottom)], fill)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, right, bottom), fill=fill)


def square_box(x: float, y: float, radius: float) -> Box:
    """Return the square box that is centred on (x, y) and reaches `radius` each way."""
    return x - radius, y - radius, x + radius, y + radius
