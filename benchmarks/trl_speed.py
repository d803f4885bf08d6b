"""A GRPO step of ours against one of TRL's, on four shapes. Needs `pip install trl`.

    python benchmarks/trl_speed.py --out OUT

Both get the same model, LoRA, precision, threads, prompts, lengths and beta, and random rewards. A
step includes sampling and rewards. TRL reads no video, so that shape is set against our plain path.
"""

import argparse
import itertools
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from shapes import BETA, SHAPES, TEXT_MODEL, VISION_MODEL, Shape, noise, write_rows
from timed import Steps, ours, timed

# What our default trains: attention in the language model, and any connector.
_ADAPTED = r"(?!.*vis(ion|ual)).*\.[qkvo]_proj|.*(modality_projection\.proj|merger\.mlp\.[02])"


def trl(folder: Path, shape: Shape, model: str, steps: int) -> Steps:
    """At its fastest without vLLM: one batch, SDPA, no checkpointing, and nothing saved."""
    from datasets import Dataset, Image
    from peft import LoraConfig
    from transformers import AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    on_gpu, times, sampling = torch.cuda.is_available(), [], Counter[int]()

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            torch.zeros(1, device="cuda" if on_gpu else "cpu").item()  # waits for the device
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    class Trainer(GRPOTrainer):
        def _generate(self, *arguments: Any, **options: Any) -> Any:
            began, found = time.perf_counter(), super()._generate(*arguments, **options)
            sampling[len(times)] += time.perf_counter() - began
            return found

    settings = GRPOConfig(
        str(folder / "trl"),
        max_steps=steps,
        per_device_train_batch_size=shape.prompts * shape.group,
        num_generations=shape.group,
        max_completion_length=shape.new_tokens,
        generation_kwargs={"min_new_tokens": shape.new_tokens},
        beta=BETA,
        gradient_checkpointing=False,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
        save_strategy="no",
        report_to="none",
    )
    rows, processor = Dataset.from_list(json.loads((folder / "rows.json").read_text())), None
    if shape.medium:
        rows, processor = rows.cast_column("image", Image()), AutoProcessor.from_pretrained(model)
        processor.image_processor.do_image_splitting = False  # one tile, as we have
        processor.tokenizer.padding_side = "left"
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=_ADAPTED)
    Trainer(
        model, noise, settings, rows, None, processor, peft_config=lora, callbacks=[Clock()]
    ).train()
    return [
        {"time/step": end - start, "time/sample": sampling[step]}
        for step, (start, end) in enumerate(itertools.pairwise(times), 1)
    ]


def compare(name: str, folder: Path, model: str, steps: int) -> str:
    shape, rows = SHAPES[name], folder / "rows.json"
    folder.mkdir(parents=True, exist_ok=True)
    write_rows(rows, shape, model, shape.prompts * steps + 2)
    overrides = shape.overrides(model, rows, steps)
    own = timed(folder / "ours.json", ours, folder / "ours", overrides)
    if shape.medium == "video":
        plain = [*overrides, "execution.attention=sdpa", "doctor.enabled=false"]
        other = timed(folder / "plain.json", ours, folder / "plain", plain)
    else:
        other = timed(folder / "trl.json", trl, folder, shape, model, steps)
    cells = [
        f"{one.seconds():.2f} s ({one.seconds('sample'):.2f} sampling), {one.gigabytes:.1f} GB"
        for one in (own, other)
    ]
    ratios = f"{other.seconds() / own.seconds():.1f} | {own.gigabytes / other.gigabytes:.2f}"
    return f"| {name} | {' | '.join(cells)} | {ratios} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=4, help="the first is not counted")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--text-model", default=TEXT_MODEL)
    parser.add_argument("--vision-model", default=VISION_MODEL)
    args = parser.parse_args()
    print("| shape | ours | TRL | step rate | memory |\n|---|---|---|---|---|", flush=True)
    for name in args.shapes:
        model = args.vision_model if SHAPES[name].medium else args.text_model
        print(compare(name, args.out.resolve() / name, model, args.steps), flush=True)


if __name__ == "__main__":
    main()
