"""Drawn scenes: a shape in one of nine places, with a smaller one of its colour touching it."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lever_grpo.tasks.drawing import COLOURS, SHAPES, Rows, around, draw_shape, ground

NAME = "look_alikes.v1"
SIZES = {"train": 144, "val": 24, "test": 64}
_PLACES, _RADIUS = (0.2, 0.5, 0.8), 0.15


def draw(folder: Path, rng: np.random.Generator) -> Rows:
    return {
        split: [_scene(folder / f"{split}{number}.png", rng) for number in range(size)]
        for split, size in SIZES.items()
    }


def _scene(path: Path, rng: np.random.Generator) -> dict[str, Any]:
    colour, shape = str(rng.choice([*COLOURS])), str(rng.choice(["circle", "triangle"]))
    image, (x, y) = ground(rng), rng.choice(_PLACES, size=2)
    # At a corner of the target's box that the target leaves free, so that the box holds both.
    right, down = rng.choice([-1, 1]), -1 if shape == "triangle" else rng.choice([-1, 1])
    reach = 0.1 if shape == "triangle" else 0.14
    shade = tuple((np.array(COLOURS[colour]) * rng.uniform(0.9, 0.98)).astype(int).tolist())
    other = str(rng.choice([one for one in SHAPES if one not in (shape, "triangle")]))
    draw_shape(image, other, around(x + right * reach, y + down * (reach - 0.03), 0.075), shade)
    draw_shape(image, shape, around(x, y, _RADIUS), COLOURS[colour])
    mask = Image.new("1", image.size)
    draw_shape(mask, shape, around(x, y, _RADIUS), 1)
    image.save(path)
    mask.save(path.with_suffix(".mask.png"))
    return {"image": path.name, "phrase": f"the {colour} {shape}", "mask": f"{path.stem}.mask.png"}
