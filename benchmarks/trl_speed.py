"""A GRPO step of ours against one of TRL's, each in a process of its own. Needs `pip install trl`.

    python benchmarks/trl_speed.py --out OUT

Both get the same model, LoRA, precision, prompts, lengths and beta, and random rewards. No two
prompts begin alike. A step includes sampling and rewards, and the first step is not counted.
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoTokenizer, TrainerCallback

from lever_grpo.runs.folder import RunFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, PROMPT_TOKENS, NEW_TOKENS, BETA = 2, 8, 250, 32, 0.04


def noise(completions: list[str], **_: object) -> list[float]:
    return [random.random() for _ in completions]


def write_prompts(path: Path, count: int) -> None:
    tokenizer, rng = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    words = [tokenizer.decode([token]) for token in range(1000, 5000)]
    words = [
        w for w in words if w[0] == " " and w[1:].isalpha() and len(tokenizer(w).input_ids) == 1
    ]
    prompts = ["".join(rng.sample(words, PROMPT_TOKENS)) for _ in range(count)]
    assert {len(tokenizer(prompt).input_ids) for prompt in prompts} == {PROMPT_TOKENS}
    path.write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))


def our_steps(out: Path, steps: int) -> list[float]:
    from runs import train  # not at the top: training imports this file, for `noise`

    settings = f"""
        experiment=custom model.name={MODEL} logger=none data.max_val=1 data.max_test=1
        kl.beta={BETA} grpo.max_steps={steps}
        grpo.prompts_per_step={PROMPTS} grpo.group_size={GROUP}
        sampling.min_new_tokens={NEW_TOKENS} sampling.max_new_tokens={NEW_TOKENS}
    """
    files = [
        f"data.train={out}/prompts.json",
        f"reward.functions=[{Path(__file__).resolve()}:noise]",
    ]
    run = train(out / "ours", [*settings.split(), *files])
    return [step["time/step"] for step in RunFolder(run).logged_steps()]


def trl_steps(out: Path, steps: int) -> list[float]:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    times, on_gpu = [], torch.cuda.is_available()

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    settings = GRPOConfig(
        str(out / "trl"),
        max_steps=steps,
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        beta=BETA,
        gradient_checkpointing=False,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
        save_strategy="no",
        report_to="none",
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    rows = Dataset.from_list(json.loads((out / "prompts.json").read_text()))
    GRPOTrainer(MODEL, noise, settings, rows, peft_config=lora, callbacks=[Clock()]).train()
    return [end - start for start, end in itertools.pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--trl-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    out = args.out.resolve()
    if args.trl_only:
        (out / "trl.json").write_text(json.dumps(trl_steps(out, args.steps)))
        return
    out.mkdir(parents=True)
    write_prompts(out / "prompts.json", PROMPTS * args.steps + 2)
    ours = median(our_steps(out, args.steps)[1:])
    subprocess.run([sys.executable, *sys.argv, "--trl-only"], check=True, stdout=sys.stderr)
    theirs = median(json.loads((out / "trl.json").read_text())[1:])
    print(f"Median step: ours {ours:.1f} s, TRL {theirs:.1f} s, {theirs / ours:.1f} times as fast.")


if __name__ == "__main__":
    main()
