"""Drawn scenes with three kinds of question, and ten answers to each. All are model-written."""

from pathlib import Path
from typing import Any

import numpy as np

from lever_grpo.data.pictures import picture_of
from lever_grpo.data.rows import Row
from lever_grpo.tasks.drawing import COLOURS, SHAPES, Rows, around, draw_shape, drawn_once, ground

SCENES = {"train": 80, "val": 16, "test": 40}
_QUESTIONS = {
    "colour": ["What colour is shown?", "Which paint was used?", "What is the hue?"],
    "shape": ["What shape is shown?", "Which figure was drawn?", "What is the outline?"],
    "count": ["How many are shown?", "Which number were drawn?", "What is the count?"],
}
_ALSO_CALLED = {
    **{"red": "crimson", "blue": "navy", "green": "emerald", "yellow": "gold"},
    **{"circle": "round", "square": "box", "triangle": "pyramid"},
    **{"1": "single", "2": "pair", "3": "trio"},
}


def sample_scenes(cache_dir: str, seed: int) -> dict[str, list[Row]]:
    return {
        split: [
            Row(
                one["question"],
                tuple(one["answers"]),
                where=f"sample data, {split} row {number}",
                media=(picture_of(one["image"]),),
            )
            for number, one in enumerate(rows, 1)
        ]
        for split, rows in drawn_once(cache_dir, "questions.v1", _draw, seed).items()
    }


def _draw(folder: Path, rng: np.random.Generator) -> Rows:
    return {
        split: [
            row for number in range(size) for row in _scene(folder / f"{split}{number}.png", rng)
        ]
        for split, size in SCENES.items()
    }


def _scene(path: Path, rng: np.random.Generator) -> list[dict[str, Any]]:
    colour, shape, count = str(rng.choice([*COLOURS])), str(rng.choice(SHAPES)), rng.integers(1, 4)
    image = ground(rng)
    for corner in rng.permutation(4)[:count]:
        x, y = 0.26 + 0.48 * np.array(divmod(corner, 2)) + rng.uniform(-0.04, 0.04, size=2)
        draw_shape(image, shape, around(x, y, rng.uniform(0.12, 0.19)), COLOURS[colour])
    image.save(path)
    return [
        {
            "image": path.name,
            "question": str(rng.choice(_QUESTIONS[kind])),
            "answers": [answer] * usual + [_ALSO_CALLED[answer]] * (10 - usual),
        }
        for kind, answer in {"colour": colour, "shape": shape, "count": str(count)}.items()
        for usual in [int(rng.integers(7, 10))]
    ]
