"""The memory that runs of real sizes need on a GPU, counted without weights. It needs no GPU.

    python -m benchmarks.memory_table

Each row sets no memory option but `execution.memory_gb`, as a user of that card would.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import random_models
from lever_grpo.commands.memory_count import count_memory
from lever_grpo.recipes.model_source import ModelSource
from tests.support.commands import composed


class Row(NamedTuple):
    """A config, and the card that it has to fit."""

    name: str
    model: str  # a key of `random_models.SIZES`
    overrides: list[str]
    memory_gb: float
    prompt_tokens: int = 256  # with those of its media


def _lora(prompts: int, new_tokens: int, *more: str) -> list[str]:
    shape = [f"grpo.prompts_per_step={prompts}", f"sampling.max_new_tokens={new_tokens}"]
    return ["experiment=custom", "lora.targets=all-linear", *shape, *more]


def _preset(name: str, model: str, prompt_tokens: int) -> Row:
    return Row(name, model, [f"experiment={name}", "data.train=null"], 80, prompt_tokens)


# A selector is tiny beside its reader, which answers 32 prompts at once and is never updated.
_READER = _lora(
    32, 5, "grpo.group_size=2", "sampling.batch_size=64", "optimizer.micro_batch_size=1"
)
_SERVED = ("sampler=vllm", "trainer=fsdp")
_IN_FULL = (
    *("experiment=custom", "lora.r=0", "grpo.prompts_per_step=16"),
    *("sampling.max_new_tokens=4096", *_SERVED),
)
SHARDED_ROWS = [
    Row(
        "Qwen2.5-7B in full, 16 x 8 x 4,096, on four cards",
        "qwen2_5_7b",
        [*_IN_FULL, "trainer.devices=4"],
        80,
    ),
    Row(
        "Qwen2.5-32B in full, 16 x 8 x 4,096, on sixteen cards",
        "qwen2_5_32b",
        [*_IN_FULL, "trainer.devices=8", "trainer.num_nodes=2"],
        80,
    ),
    Row("the same with LoRA, on two", "qwen2_5_32b", _lora(16, 4096, *_SERVED), 80),
]
ROWS = [
    Row("Qwen2.5-1.5B, 16 x 8 x 4,096", "qwen2_5_1_5b", _lora(16, 4096), 24),
    Row("Qwen2.5-7B, 16 x 8 x 4,096", "qwen2_5_7b", _lora(16, 4096), 80),
    Row("the same with nf4", "qwen2_5_7b", _lora(16, 4096, "model.quantization=nf4"), 24),
    Row("Llama-3.1-8B, 1 x 8 x 20,000", "llama3_8b", _lora(1, 20_000), 40),
    _preset("math_full", "qwen2_5_7b", 256),
    _preset("fairness_hallucination_full", "llama3_8b", 1024),
    _preset("negative_points_full", "qwen2_5_vl_7b", 1152),  # an image of 840 pixels has 900
    _preset("refine_mask_full", "qwen2_5_vl_7b", 1152),
    _preset("video_qa_full", "qwen2_5_vl_3b", 1280),  # 8 frames of 448 pixels have 1,024
    Row("selector_vqa_full's reader", "qwen2_5_vl_3b", _READER, 80, 1024),
]


def main() -> None:
    """Print the table, a row at a time."""
    print("| run | prompt tokens | card | sampling | update |\n|---|---|---|---|---|", flush=True)
    for row in [*ROWS, *SHARDED_ROWS]:
        with tempfile.TemporaryDirectory() as folder:
            random_models.save(row.model, Path(folder), weights=False)
            card = f"execution.memory_gb={row.memory_gb}"
            config = composed(*row.overrides, f"model.name={folder}", card)
            source = ModelSource(config, None, has_media="_vl_" in row.model)
            peaks = count_memory(config, source, row.prompt_tokens).gigabytes
        sizes = (row.memory_gb, peaks["sampling"], peaks["update"])
        cells = [row.name, f"{row.prompt_tokens:,}", *(f"{size:.3g} GB" for size in sizes)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
