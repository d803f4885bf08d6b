"""Drawn sample scenes: a circle with a square behind it, which a loose box takes in too."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lever_grpo.tasks.drawing import COLOURS, Rows, draw_shape, random_background, square_box

NAME = "spills.v1"
SIZES = {"train": 192, "val": 24, "test": 64}
_CENTRES, _JITTER, _RADIUS = (0.27, 0.73), 0.015, 0.15
_SQUARE_OFFSET, _SQUARE_RADIUS = 0.12, 0.105


def draw(folder: Path, rng: np.random.Generator) -> Rows:
    """Write the sample images and their masks into `folder`, and return their records by split."""
    return {
        split: [_draw_scene(folder / f"{split}{number}.png", rng) for number in range(size)]
        for split, size in SIZES.items()
    }


def _draw_scene(path: Path, rng: np.random.Generator) -> dict[str, Any]:
    """Write a scene and its mask, and return its record. The square is at one of four corners."""
    colour, image = str(rng.choice([*COLOURS])), random_background(rng)
    centre = rng.choice(_CENTRES, size=2) + rng.uniform(-_JITTER, _JITTER, size=2)
    corner = centre + rng.choice([-1, 1], size=2) * _SQUARE_OFFSET
    shade = tuple((np.array(COLOURS[colour]) * rng.uniform(0.85, 0.95)).astype(int).tolist())
    circle, mask = square_box(centre[0], centre[1], _RADIUS), Image.new("1", image.size)
    draw_shape(image, "square", square_box(corner[0], corner[1], _SQUARE_RADIUS), shade)
    draw_shape(image, "circle", circle, COLOURS[colour])
    draw_shape(mask, "circle", circle, 1)
    image.save(path)
    mask.save(path.with_suffix(".mask.png"))
    return {"image": path.name, "phrase": f"the {colour} circle", "mask": f"{path.stem}.mask.png"}
