"""One trainer's steps, in a process of its own: their times and its peak memory."""

import json
import multiprocessing
import os
import runpy
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

from lever_grpo.runs.folder import RunFolder
from lever_grpo.runtime.usage import peak_gigabytes

Steps = list[dict[str, float]]  # each has `time/step`, and perhaps its phases


@dataclass(frozen=True)
class Timing:
    steps: Steps
    gigabytes: float  # of the GPU, if there is one

    def seconds(self, phase: str = "step") -> float:
        """The median, without the first step."""
        return median(step.get(f"time/{phase}", 0) for step in self.steps[1:])


def timed(record: Path, trainer: Callable[..., Steps], *arguments: Any) -> Timing:
    """What `record` holds already is not measured again."""
    if not record.exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            record.write_text(json.dumps(pool.submit(_measure, trainer, *arguments).result()))
    return Timing(*json.loads(record.read_text()))


def _measure(trainer: Callable[..., Steps], *arguments: Any) -> tuple[Steps, float]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the benchmark's own table goes there
    steps = trainer(*arguments)
    if torch.cuda.is_available():
        return steps, torch.cuda.max_memory_allocated() / 1e9
    return steps, peak_gigabytes()


def ours(folder: Path, overrides: list[str]) -> Steps:
    sys.argv = ["train", *overrides, f"hydra.run.dir={folder}", "overwrite=true"]
    runpy.run_module("lever_grpo.train", run_name="__main__")
    return RunFolder(folder).logged_steps()
