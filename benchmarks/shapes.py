"""The shapes of a GRPO step that the speed benchmarks time, and rows that have them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import AutoTokenizer

from lever_grpo.data.chat.conversations import user_turn
from lever_grpo.tasks.drawing import SIDE
from lever_grpo.tasks.math import make_sample_data
from lever_grpo.tasks.video_qa.sample_data import write_clip

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
BETA = 0.04
OWN_CODE = Path(__file__).resolve().with_name("own_code.py")


@dataclass(frozen=True)
class Shape:
    """The size of a GRPO step: its prompts, their lengths, and any image or video in each."""

    prompts: int
    prompt_tokens: int  # text alone, without any medium or chat template
    new_tokens: int
    group_size: int = 8
    medium: str | None = None
    ends: bool = False  # whether its prompts are questions, whose answers end by themselves

    @property
    def samples(self) -> int:
        """The number of completions in a step."""
        return self.prompts * self.group_size

    def overrides(self, model: str, rows: Path, steps: int) -> list[str]:
        """Return the overrides that make `experiment=custom` take steps of this shape.

        The media cache is off, so that no step reuses a medium from an earlier one. An image is
        one tile, as it is for TRL.
        """
        return f"""
            experiment=custom model.name={model} data.train={rows} logger=none media.cache_gb=0
            reward.functions=[{OWN_CODE}:random_reward] kl.beta={BETA}
            data.max_val=1 data.max_test=1 grpo.max_steps={steps}
            {"media.tiles=false" if self.medium else ""}
            grpo.prompts_per_step={self.prompts} grpo.group_size={self.group_size}
            sampling.min_new_tokens={0 if self.ends else self.new_tokens}
            sampling.max_new_tokens={self.new_tokens}
        """.split()


SHAPES = {
    "long_prompt": Shape(2, 250, 32),
    "long_answer": Shape(2, 50, 128),
    "very_long_answer": Shape(1, 50, 1024, group_size=4),
    "own_ending": Shape(2, 60, 256, ends=True),
    "image": Shape(1, 19, 24, medium="image"),
    "video": Shape(1, 19, 24, group_size=4, medium="video"),
}


def write_rows(path: Path, shape: Shape, model: str, count: int) -> None:
    """Write rows of random words in this shape as JSON, with their media beside the file.

    No two prompts begin alike, and no two share a medium. A shape that ends gets real questions.
    """
    if shape.ends:
        questions = [row["question"] for row in make_sample_data(0)["train"][:count]]
        path.write_text(json.dumps([{"prompt": user_turn(question)} for question in questions]))
        return
    tokenizer, rng = AutoTokenizer.from_pretrained(model), np.random.default_rng(0)
    pieces = [tokenizer.decode([token]) for token in range(min(len(tokenizer), 5000))]
    words = [piece for piece in pieces if piece[:1] == " " and piece[1:].isascii()]
    words = [word for word in words if word[1:].isalpha()]
    rows = []
    for number in range(count):
        ids = tokenizer.encode(
            "".join(rng.choice(words, shape.prompt_tokens)), add_special_tokens=False
        )
        text = tokenizer.decode(ids[: shape.prompt_tokens])
        if shape.medium is None:
            rows.append({"prompt": text})
            continue
        medium = _write_medium(path.with_name(str(number)), shape.medium, rng)
        rows.append({"prompt": [{"role": "user", "content": text}], shape.medium: str(medium)})
    path.write_text(json.dumps(rows))


def _write_medium(stem: Path, kind: str, rng: np.random.Generator) -> Path:
    """Write an image or a video of random colours, and return its path."""
    blocks = rng.integers(256, size=(8, 8, 8, 3), dtype=np.uint8)
    frames = [Image.fromarray(block).resize((SIDE, SIDE)) for block in blocks]
    if kind == "image":
        frames[0].resize((512, 512)).save(path := stem.with_suffix(".png"))
    else:
        write_clip(path := stem.with_suffix(".mp4"), frames, fps=1)  # 4 frames are read
    return path
