"""Measuring a trainer's step times and peak memory, in a process of its own."""

import json
import multiprocessing
import os
import platform
import re
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any, NoReturn
from unittest import mock

import torch

from lever_grpo.runtime.usage import peak_gigabytes

Steps = list[dict[str, float]]  # each has `time/step`, and perhaps its phases


@dataclass
class Timing:
    """The finished steps of one training run, its peak memory, and how it ended."""

    steps: Steps = field(default_factory=list)
    gigabytes: float = 0.0  # peak memory: the GPU's if there is one, or else the process's
    status: str = "interrupted"  # or finished, abandoned or failed
    error: str = ""
    start_gigabytes: float = 0.0  # the peak before the first step, where the trainer notes it

    def counted(self, phase: str = "step") -> list[float]:
        """Return the seconds of each step or of one of its phases, without the warm-up step."""
        return [step.get(f"time/{phase}", 0) for step in self.steps[1:]]

    def seconds(self, phase: str = "step") -> float:
        """Return the median time of a step or of one of its phases, without the warm-up step."""
        return median(self.counted(phase))

    def seconds_per_token(self) -> float:
        """Return the counted steps' time over their answers' mean lengths."""
        return sum(self.counted()) / sum(step["length/mean"] for step in self.steps[1:])

    @classmethod
    def read(cls, record: Path) -> "Timing":
        """Read the timing in the file `record`, or return an empty one if there is no file."""
        return cls(**json.loads(record.read_text())) if record.exists() else cls()

    def write(self, record: Path) -> None:
        """Replace the file `record` with this timing, atomically."""
        partial = record.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self)))
        partial.replace(record)


class Recorder:
    """Writes a timing to its file after every step, from inside the measured process."""

    def __init__(self, record: Path) -> None:
        self.record, self.timing = record, Timing()

    def add_step(self, step: Mapping[str, float]) -> None:
        """Record a finished step's metrics, and the peak memory so far."""
        self.timing.steps.append(dict(step))
        self.save()

    def save(self, status: str = "interrupted", error: str = "") -> None:
        """Write the timing, with the status that holds if nothing more is written."""
        self.timing.gigabytes, self.timing.status, self.timing.error = _peak(), status, error
        self.timing.write(self.record)

    def exit(self, status: str = "finished") -> NoReturn:
        """Write the timing and end the process at once. Any thread may call this."""
        self.save(status)
        os._exit(0)


def _peak() -> float:
    """Return the peak memory so far in GB: the GPU's if there is one, or else this process's."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    status = Path("/proc/self/status")  # Linux's `getrusage` starts from the parent's peak
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else "")
    return int(kilobytes[0]) * 1024 / 1e9 if kilobytes else peak_gigabytes()


def measure(record: Path, trainer: Callable[..., object], *arguments: Any) -> Timing:
    """Call `trainer(*arguments, recorder=...)` in a new process, and return its timing.

    The timing is kept in the file `record`, and a failure is recorded there too. A record that
    exists is returned as it is, unless it was interrupted before its first counted step.
    """
    timing = Timing.read(record)
    if timing.status != "interrupted" or timing.counted():
        return timing
    process = multiprocessing.get_context("spawn").Process(
        target=_run_and_record, args=(record, trainer, *arguments)
    )
    process.start()
    process.join()
    timing = Timing.read(record)
    if timing.status == "interrupted":  # as when the system kills it for its memory
        timing.status, timing.error = "failed", f"exit code {process.exitcode}"
        timing.write(record)
    return timing


def measure_once(record: Path, trainer: Callable[..., object], *arguments: Any) -> Timing:
    """Return what `measure` does, but exit if the trainer fails, and keep no record of that."""
    timing = measure(record, trainer, *arguments)
    if timing.status == "failed":
        record.unlink()
        sys.exit(f"The measurement {record} failed: {timing.error}")
    return timing


def _run_and_record(record: Path, trainer: Callable[..., object], *arguments: Any) -> None:
    """Call the trainer with a recorder, and record how it ended."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keep stdout for the benchmark's table
    recorder = Recorder(record)
    try:
        trainer(*arguments, recorder=recorder)
    except (Exception, SystemExit) as error:
        if getattr(error, "code", None) not in (130, 143):  # our command's exits on a signal
            recorder.save("failed", f"{type(error).__name__}: {error}".splitlines()[0][:200])
        raise
    recorder.save("finished")


def train_in_process(folder: Path, overrides: list[str], recorder: Recorder | None = None) -> None:
    """Run our `train` command in this process, and give each logged step to any recorder."""
    from lever_grpo.runs.metrics_logger import MetricsLogger

    log_step = MetricsLogger.log_step

    def log_and_record(
        logger: MetricsLogger, stage: str, step: int, metrics: Any, every: int
    ) -> None:
        log_step(logger, stage, step, metrics, every)
        if recorder:
            recorder.add_step(metrics)

    sys.argv = ["train", *overrides, f"hydra.run.dir={folder}", "overwrite=true"]
    with mock.patch.object(MetricsLogger, "log_step", log_and_record):
        runpy.run_module("lever_grpo.train", run_name="__main__")


def train_steps_only(folder: Path, overrides: list[str], recorder: Recorder) -> None:
    """Run our `train` command in this process, with no evaluation and no doctor.

    Neither is part of a step, and with long answers they would take longer than the steps do.
    """
    from lever_grpo.core.rollouts import Prediction
    from lever_grpo.runs.context import RunContext

    def placeholders(_: RunContext, examples: Sequence[Any], name: str = "") -> list[Prediction]:
        if not recorder.timing.steps:
            recorder.timing.start_gigabytes = _peak()
        return [
            Prediction(example.id, example.task, [], {"reward": 0.0, "accuracy": 0.0}, {})
            for example in examples
        ]

    with mock.patch.object(RunContext, "predict", placeholders):
        train_in_process(folder, [*overrides, "doctor.enabled=false"], recorder)


def describe_machine() -> str:
    """Name the GPU, or else the CPU and its threads, and the versions of the libraries."""
    if torch.cuda.is_available():
        device = torch.cuda.get_device_name()
    else:
        cpuinfo = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
        name = names[0] if names else platform.processor() or platform.machine()
        capability = torch.backends.cpu.get_cpu_capability()
        device = f"{name} ({capability}), {torch.get_num_threads()} threads"
    versions = [
        f"{library} {installed.version}"
        for library in ("torch", "transformers", "peft", "trl")
        for installed in list(metadata.distributions(name=library))[:1]
    ]
    return f"{device}; {', '.join(versions)}"
