"""The doctor as a command: a dry run, its findings, and what the real run would cost."""

import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from lever_grpo.commands.components import build_components
from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.schema import Config
from lever_grpo.errors import Stopped
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.results import Results
from lever_grpo.runtime import console, ranks, usage
from lever_grpo.strategies.launch import launch
from lever_grpo.training.dry_run import DryRun


def check_up(config: Config, folder: RunFolder) -> None:
    """Take a few training steps and discard them, then print the findings, time and memory.

    Given `execution.memory_gb`, only count whether the run would fit such a device.
    """
    if isinstance(config, LanguageConfig) and config.execution.memory_gb:
        from lever_grpo.commands.memory_count import report_memory  # transformers is slow to load

        report_memory(config)
        return
    began, device = time.monotonic(), launch(config.trainer)
    context, stages, doctor = build_components(config, device)
    task, dry_run = context.task, DryRun(context, doctor, time.monotonic() - began)

    def write_summary(status: str, **extra_fields: Any) -> None:
        """Write the dry run's summary, unless the folder holds a training run's results."""
        if ranks.rank() == 0 and not folder.has_results():
            with folder.locked():
                folder.check_free(overwrite=False)
                summary = Results(task).summary(status, config.seed)
                folder.write_summary(summary | doctor.summary() | extra_fields)

    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            closing(task),
            context.runner.running(),
            doctor.stop_if_unscorable(),
        ):
            task.set_cache_dir(Path(ranks.on_rank_zero(lambda: scratch)))
            dry_run.run(stages)
            ranks.gather(lambda: None)  # rank 0 keeps its folder until the others have read it
    except Stopped:
        write_summary("stopped")
        raise
    seconds, gigabytes = dry_run.seconds, _peak_gigabytes(device)
    write_summary("finished", estimate={"seconds": seconds, "gigabytes": gigabytes})
    codes = ", ".join(dict.fromkeys(finding.code for finding in doctor.finding_log.findings))
    memory = " and ".join(f"{size:.1f} GB of {kind}" for kind, size in gigabytes.items())
    phases = "".join(f"\n  {phase:<12}{_duration(seconds[phase]):>9}" for phase in seconds)
    console.say(
        f"{f'Findings: {codes}.' if codes else 'No findings.'}\n"
        f"The run should take about {_duration(sum(seconds.values()))}, in {memory}.{phases}\n"
        "That is from a few real steps, which were thrown away. Longer samples would take more."
    )


def _peak_gigabytes(device: torch.device) -> dict[str, float]:
    """Return the process's peak use of memory, and of GPU memory if it has a GPU, by label."""
    gigabytes = {"memory": usage.peak_gigabytes()}
    if device.type == "cuda":
        gigabytes["GPU memory"] = torch.cuda.max_memory_reserved(device) / 1e9
    return gigabytes


def _duration(seconds: float) -> str:
    """Format seconds as a rough duration, such as "40 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
