"""The selector's accuracy tables: default settings, several seeds, one table for each data set.

    python benchmarks/selector_accuracy.py --out OUT sample path/to/trec path/to/banking77

A data set is `sample`, or a folder with train.csv and test.csv. Its first seed starts from an
empty cache, and the others share that cache. Runs that have finished in OUT are not repeated.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from lever_grpo.runs.folder import RunFolder

ENTRIES = {
    "random": "random",
    "similarity": "similarity",
    "start": "start",
    "pretrain": "after RCE",
    "grpo": "after GRPO",
}


def train(data: str, seed: int, out: Path, overrides: list[str]) -> Path:
    run = out / Path(data).name / f"seed{seed}"
    if (run / "cost.json").exists():
        return run
    files = [] if data == "sample" else [f"data.{n}={data}/{n}.csv" for n in ("train", "test")]
    settings = [f"seed={seed}", f"cache_dir={run.parent / 'cache'}", f"hydra.run.dir={run}"]
    command = [sys.executable, "-m", "lever_grpo.train", *files, *settings, *overrides]
    began = time.monotonic()
    process = subprocess.Popen([*command, "overwrite=true"], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cost = {"minutes": (time.monotonic() - began) / 60, "gigabytes": peak / 1e9}
    (run / "cost.json").write_text(json.dumps(cost))
    return run


def accuracies(runs: list[Path], entry: str, split: str) -> np.ndarray:
    """[seeds, examples], in points."""
    predictions = [RunFolder(run).read_predictions(entry, split) for run in runs]
    return np.array([[100 * one.scores["accuracy"] for one in rows] for rows in predictions])


def interval(values: np.ndarray) -> str:
    """The mean of [seeds, examples], with a 95% interval from resampling both."""
    rng, (seeds, examples) = np.random.default_rng(0), values.shape
    means = [
        values[rng.integers(seeds, size=seeds)][:, rng.integers(examples, size=examples)].mean()
        for _ in range(10_000)
    ]
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{values.mean():.1f} ({low:.1f} to {high:.1f})"


def report(name: str, runs: list[Path], split: str) -> None:
    scores = {entry: accuracies(runs, entry, split) for entry in ENTRIES}
    rows = {title: scores[entry] for entry, title in ENTRIES.items()}
    rows["GRPO minus RCE, paired"] = scores["grpo"] - scores["pretrain"]
    rows["GRPO minus similarity, paired"] = scores["grpo"] - scores["similarity"]
    print(f"\n{name}, {scores['grpo'].shape[1]} {split} rows\n")
    print("| | accuracy (95% interval) | by seed |\n|---|---|---|")
    for title, values in rows.items():
        print(f"| {title} | {interval(values)} | {', '.join(f'{m:.1f}' for m in values.mean(1))} |")
    costs = [json.loads((run / "cost.json").read_text()) for run in runs]
    minutes = ", ".join(f"{cost['minutes']:.1f}" for cost in costs)
    print(
        f"\nMinutes by seed: {minutes}. Peak memory: {max(c['gigabytes'] for c in costs):.1f} GB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    for data in args.data:
        runs = [train(data, seed, args.out.resolve(), args.set) for seed in range(args.seeds)]
        report(Path(data).name, runs, args.split)


if __name__ == "__main__":
    main()
