"""Shapes on a plain ground, and a place for them, for the recipes' generated sample data."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from lever_grpo.core.seeds import random_for
from lever_grpo.data.files import replacing, write_json
from lever_grpo.data.json_files import read_json

Rows = dict[str, list[dict[str, Any]]]  # by split
Box = tuple[float, float, float, float]  # in 0..1
SIDE = 256
COLOURS = {
    "red": (215, 45, 40),
    "blue": (40, 85, 210),
    "green": (40, 160, 70),
    "yellow": (240, 205, 40),
}
SHAPES = ("circle", "square", "triangle")


def drawn_once(
    cache_dir: str, name: str, draw: Callable[[Path, np.random.Generator], Rows], seed: int
) -> Rows:
    """`draw` writes media into a folder, and gives rows that name them. Rename it to change it."""
    folder = Path(cache_dir).expanduser().absolute() / "sample_data" / f"{name}.seed{seed}"
    if not folder.is_dir():
        with contextlib.suppress(FileExistsError), replacing(folder) as draft:
            draft.mkdir()
            write_json(draft / "rows.json", draw(draft, random_for(seed, name)))
            if folder.exists():  # another run was quicker, and is reading its own
                raise FileExistsError
    rows: Rows = read_json(folder / "rows.json")
    for row in (row for own in rows.values() for row in own):
        row |= {key: str(folder / row[key]) for key in ("image", "video", "mask") if key in row}
    return rows


def ground(rng: np.random.Generator) -> Image.Image:
    shade = rng.integers(205, 240) + rng.integers(-8, 9, size=3)
    return Image.new("RGB", (SIDE, SIDE), tuple(shade.tolist()))


def draw_shape(image: Image.Image, shape: str, box: Box, fill: Any) -> None:
    pen, (left, top, right, bottom) = ImageDraw.Draw(image), (SIDE * edge for edge in box)
    if shape == "triangle":
        pen.polygon([((left + right) / 2, top), (right, bottom), (left, bottom)], fill)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, right, bottom), fill=fill)


def around(x: float, y: float, radius: float) -> Box:
    return x - radius, y - radius, x + radius, y + radius
