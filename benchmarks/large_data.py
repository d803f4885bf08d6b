"""Time and memory until `train` begins its first optimiser step, on large data.

    python benchmarks/large_data.py --out OUT [CASE ...]

The chat cases give SmolLM2-135M a million rows. `small` gives it a thousand, and so shows what the
rest costs. `bank` gives the selector 100,000 rows, with a random encoder as wide as MiniLM and a
tiny reader.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lever_grpo.runtime.usage import peak_gigabytes

sys.path.append(str(Path(__file__).parents[1]))

CHAT = ["experiment=custom", "data.max_val=8", "data.max_test=8"]
GRPO, SFT = [*CHAT, "sft.max_steps=0"], [*CHAT, "sft.max_steps=10"]
BANK = ["data.max_val=50", "data.max_test=50", "collect.max_prompts=2000"]
CASES = {  # the file, its rows, and the settings
    "small": ("small.jsonl", 1000, GRPO),
    "small_sft": ("small.jsonl", 1000, SFT),
    "jsonl": ("million.jsonl", 10**6, GRPO),
    "jsonl_sft": ("million.jsonl", 10**6, SFT),
    "csv": ("million.csv", 10**6, GRPO),
    "csv_sft": ("million.csv", 10**6, SFT),
    "bank": ("bank.csv", 100_100, BANK),
}
WORDS = ["red", "blue", "green", "black", "car", "hat", "bike", "door", "cup", "coat", "boat"]


def rows(count: int) -> Iterator[dict[str, str]]:
    for number, picks in enumerate(np.random.default_rng(0).integers(len(WORDS), size=(count, 16))):
        words = [WORDS[pick] for pick in picks]
        prompt = f"List {number} has {', '.join(words)}. Which comes first? Say one word."
        yield {"prompt": prompt, "completion": words[0], "answer": words[0]}


def bank_rows(count: int) -> Iterator[dict[str, str]]:
    """Short ones, in words that the tiny encoder knows."""
    from tests.support.models import WORDS as KNOWN

    for number, words in enumerate(np.random.default_rng(0).choice(KNOWN, size=(count, 4))):
        yield {"text": f"{' '.join(words)} {number}", "label": words[0]}


def write_rows(path: Path, count: int) -> None:
    make = bank_rows if path.stem == "bank" else rows
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(next(make(1))))
            writer.writeheader()
            writer.writerows(make(count))
            return
        for row in make(count):
            turns = [{"role": "user", "content": row["prompt"]}]
            file.write(json.dumps(row | {"prompt": turns}) + "\n")


def tiny_models(out: Path) -> list[str]:
    from transformers import AutoConfig, AutoModel

    from tests.support.models import save_causal, save_encoder

    encoder, reader = save_encoder(out / "encoder"), save_causal(out / "reader")
    wide = AutoConfig.from_pretrained(encoder, hidden_size=384, num_hidden_layers=1)
    AutoModel.from_config(wide).save_pretrained(encoder)
    return [f"selector.encoder={encoder}", f"model.name={reader}"]


def until_the_first_step(folder: Path, overrides: list[str]) -> str:
    shutil.rmtree(folder, ignore_errors=True)
    settings = [*overrides, "logger=none", f"hydra.run.dir={folder}", f"cache_dir={folder}/cache"]
    steps, began = folder / "metrics.jsonl", time.monotonic()
    run = subprocess.Popen([sys.executable, "-m", "lever_grpo.train", *settings], stdout=sys.stderr)
    while not (steps.exists() and steps.stat().st_size):
        if run.poll() is not None:
            sys.exit("The run ended before its first step.")
        time.sleep(0.1)
    seconds = time.monotonic() - began
    step = json.loads(steps.read_text().splitlines()[0])["time/step"]
    run.kill()
    peak = peak_gigabytes(os.wait4(run.pid, 0)[2])
    return f"{seconds - step:.1f} s, and {step:.1f} s for the step; {peak:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    arguments = parser.parse_args()
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    for case in arguments.cases:
        name, count, settings = CASES[case]
        if not (file := out / name).exists():
            write_rows(file, count)
        overrides = [*settings, f"data.train={file}", *(tiny_models(out) if case == "bank" else [])]
        print(f"{case}: {until_the_first_step(out / 'run', overrides)}", flush=True)


if __name__ == "__main__":
    main()
