"""Drawn scenes with three kinds of question, and ten answers to each. All are model-written."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lever_grpo.data.pictures import picture_of
from lever_grpo.data.rows import Row
from lever_grpo.tasks.drawing import (
    COLOURS,
    SHAPES,
    Rows,
    cached_sample_data,
    draw_shape,
    random_background,
    square_box,
)

_SCENES = {"train": 10, "val": 2, "test": 5}  # in proportion
_QUESTIONS = {
    "colour": ["What colour is shown?", "Which paint was used?", "What is the hue?"],
    "shape": ["What shape is shown?", "Which figure was drawn?", "What is the outline?"],
    "count": ["How many are shown?", "Which number were drawn?", "What is the count?"],
}
_SYNONYMS = {
    **{"red": "crimson", "blue": "navy", "green": "emerald", "yellow": "gold"},
    **{"circle": "round", "square": "box", "triangle": "pyramid"},
    **{"1": "single", "2": "pair", "3": "trio"},
}


def sample_scenes(cache_dir: str, seed: int, scenes: int) -> dict[str, list[Row]]:
    """Return questions by split, with this many training images. They are drawn in `cache_dir`."""
    splits: dict[str, list[Row]] = {split: [] for split in _SCENES}
    sizes = {split: max(share * scenes // _SCENES["train"], 1) for split, share in _SCENES.items()}
    folder, draw = f"{cache_dir}/{scenes}_scenes", partial(_draw_splits, sizes)
    for split, records in cached_sample_data(folder, "questions.v1", draw, seed).items():
        for number, record in enumerate(records, 1):
            question, answers = record["question"], tuple(record["answers"])
            where, media = f"sample data, {split} row {number}", (picture_of(record["image"]),)
            splits[split].append(Row(question, answers, where=where, media=media))
    return splits


def _draw_splits(sizes: dict[str, int], folder: Path, rng: np.random.Generator) -> Rows:
    """Draw every split's scenes into `folder`, and return their question records by split."""
    return {
        split: [row for i in range(size) for row in _draw_scene(folder / f"{split}{i}.png", rng)]
        for split, size in sizes.items()
    }


def _draw_scene(path: Path, rng: np.random.Generator) -> list[dict[str, Any]]:
    """Save an image of 1 to 3 like shapes, and return questions on colour, shape and count."""
    colour, shape, count = str(rng.choice([*COLOURS])), str(rng.choice(SHAPES)), rng.integers(1, 4)
    image = random_background(rng)
    for corner in rng.permutation(4)[:count]:
        x, y = 0.26 + 0.48 * np.array(divmod(corner, 2)) + rng.uniform(-0.04, 0.04, size=2)
        draw_shape(image, shape, square_box(x, y, rng.uniform(0.12, 0.19)), COLOURS[colour])
    image.save(path)
    records = []
    for kind, answer in {"colour": colour, "shape": shape, "count": str(count)}.items():
        votes = int(rng.integers(7, 10))
        answers = [answer] * votes + [_SYNONYMS[answer]] * (10 - votes)
        question = str(rng.choice(_QUESTIONS[kind]))
        records.append({"image": path.name, "question": question, "answers": answers})
    return records
