"""What the accuracy benchmarks share: timed runs, and intervals over seeds and examples."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lever_grpo.core.rollouts import Prediction
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runtime.usage import peak_gigabytes


def start_training(*overrides: str) -> subprocess.Popen[bytes]:
    """Start `train` in a subprocess, with its output on stderr."""
    command = [sys.executable, "-m", "lever_grpo.train", *overrides]
    return subprocess.Popen(command, stdout=sys.stderr)


def train(run: Path, overrides: Sequence[str]) -> Path:
    """Train into the folder `run` in a subprocess, record its cost, and return the folder.

    A run that has finished is not repeated.
    """
    if (run / "cost.json").exists():
        return run
    began = time.monotonic()
    process = start_training(*overrides, f"hydra.run.dir={run}", "overwrite=true")
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(process.args[:-1])}")
    cost = {"minutes": (time.monotonic() - began) / 60, "gigabytes": peak_gigabytes(usage)}
    (run / "cost.json").write_text(json.dumps(cost))
    return run


def evaluate(run: Path, name: str, *overrides: str) -> Path:
    """Score a run under these overrides, once, and return the scores' folder beside its own."""
    folder = run.with_name(f"{run.name}_{name}")
    if not (folder / "summary.json").exists():
        arguments = [f"run={run}", *overrides, f"hydra.run.dir={folder}", "overwrite=true"]
        command = [sys.executable, "-m", "lever_grpo.evaluate", *arguments]
        subprocess.run(command, stdout=sys.stderr, check=True)
    return folder


def format_costs(runs: Sequence[Path]) -> str:
    """Describe each run's minutes, and the highest peak memory among them."""
    costs = [json.loads((run / "cost.json").read_text()) for run in runs]
    minutes = ", ".join(f"{cost['minutes']:.1f}" for cost in costs)
    peak = max(cost["gigabytes"] for cost in costs)
    return f"Minutes by seed: {minutes}. Peak memory: {peak:.1f} GB."


def read_predictions(run: Path, entry: str, split: str = "test") -> list[Prediction]:
    """Read what a stage or baseline predicted for each example of a split."""
    return RunFolder(run).read_predictions(entry, split)


def accuracies(runs: Sequence[Path], entry: str, split: str = "test") -> np.ndarray:
    """Return a stage's or baseline's accuracy in points, as [seeds, examples]."""
    by_seed = [read_predictions(run, entry, split) for run in runs]
    return np.array([[100 * row.scores["accuracy"] for row in rows] for rows in by_seed])


def print_table(rows: dict[str, np.ndarray]) -> None:
    """Print a Markdown table with a row for each titled array of [seeds, examples]."""
    print("| | accuracy (95% interval) | by seed |\n|---|---|---|")
    for title, values in rows.items():
        by_seed = ", ".join(f"{mean:.1f}" for mean in values.mean(1))
        print(f"| {title} | {format_interval(values)} | {by_seed} |")


def format_interval(values: np.ndarray) -> str:
    """Format the mean of [seeds, examples], with a 95% interval from resampling both axes."""
    rng, (seeds, examples) = np.random.default_rng(0), values.shape
    means = [
        values[rng.integers(seeds, size=seeds)][:, rng.integers(examples, size=examples)].mean()
        for _ in range(10_000)
    ]
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{values.mean():.1f} ({low:.1f} to {high:.1f})"
