"""Drawn sample clips of moving shapes, each of which is an action. The wording is model-written."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

from lever_grpo.tasks.drawing import COLOURS, SIDE, Rows, draw_shape, random_background, square_box

_ACTIONS = [  # each has a name, and the colour, shape and direction of what moves
    ("red rolls", "red", "circle", (1, 0)),
    ("blue rises", "blue", "square", (0, -1)),
    ("green falls", "green", "triangle", (0, 1)),
    ("yellow returns", "yellow", "circle", (-1, 0)),
]
_FPS, _FRAMES = 2, 16


class Clips(NamedTuple):
    """A kind of sample data. A clip shows its actions one after another."""

    name: str  # in the cache
    action_counts: Sequence[int]  # a clip's is drawn from these
    sizes: Mapping[str, int]


KINDS = {  # by `data.sample`
    "short": Clips("actions.v2", (1, 2, 2), {"train": 80, "val": 24, "test": 64}),
    "long": Clips("long_actions.v1", (2, 3, 3), {"train": 96, "val": 32, "test": 64}),
}


def draw(kind: Clips, folder: Path, rng: np.random.Generator) -> Rows:
    """Write the sample clips into `folder`, and return their records by split."""
    return {
        split: [draw_clip(folder / f"{split}{i}.mp4", rng, kind.action_counts) for i in range(size)]
        for split, size in kind.sizes.items()
    }


def draw_clip(
    path: Path, rng: np.random.Generator, action_counts: Sequence[int] = (1, 2, 2)
) -> dict[str, Any]:
    """Write a clip of random actions to `path`, and return its Qwen-VL record."""
    shown = rng.permutation(len(_ACTIONS))[: rng.choice(action_counts)].tolist()
    length, background, frames = _FRAMES // len(shown), random_background(rng), []
    for _, colour, shape, direction in (_ACTIONS[action] for action in shown):
        centre, radius = rng.uniform(0.4, 0.6, size=2), rng.uniform(0.13, 0.22)
        for offset in np.linspace(-0.2, 0.2, length):
            frames.append(background.copy())
            x, y = centre + offset * np.array(direction)
            draw_shape(frames[-1], shape, square_box(x, y, radius), COLOURS[colour])
    write_clip(path, frames, _FPS)
    menu = " ".join(f"({number}) {name}" for number, (name, *_) in enumerate(_ACTIONS, 1))
    # The words come first, since a model finds it easier to say what it sees than its number.
    answer = ", ".join(f"{_ACTIONS[action][0]} ({action + 1})" for action in shown)
    return {
        "video": path.name,
        "conversations": [
            # The question comes first, so that a step's prompts share it as a prefix.
            {"from": "human", "value": f"Which of these does the clip show? {menu}\n<video>"},
            {"from": "gpt", "value": f"<answer>{answer}</answer>"},
        ],
    }


def write_clip(path: Path, frames: Iterable[Image.Image], fps: int) -> None:
    """Encode frames of `SIDE` by `SIDE` pixels as an MPEG-4 video at `path`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", fps, options={"threads": "1"})
        stream.codec_context.width = stream.codec_context.height = SIDE
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
