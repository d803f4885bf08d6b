"""The memory table's rows, measured on a GPU with random weights of the real sizes.

    python -m benchmarks.gpu_memory

Each row runs its largest sampling batch and its largest training pass, and no whole step. The
allocator is held to the row's card, so a row that needs more, fragmentation included, fails.
"""

import argparse
import copy
import gc
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedModel

from benchmarks import random_models
from lever_grpo.recipes.model_source import ModelSource
from lever_grpo.strategies.base import TrainStrategy
from tests.support.commands import composed

_TINY_RUN = ["grpo.prompts_per_step=2", "sampling.min_new_tokens=0", "sampling.max_new_tokens=8"]


@contextmanager
def random_weights(device: torch.device) -> Iterator[None]:
    """Make models load random weights that are drawn on the device, in place of a file's.

    Writing and reading 15 GB for each model would take longer than measuring it. The rest of
    loading, such as quantising, is the usual.
    """
    from_pretrained = PreTrainedModel.from_pretrained.__func__

    def from_random(model_class: Any, _: object, *, config: Any, **options: Any) -> Any:
        with device:
            drawn = model_class._from_config(copy.deepcopy(config), dtype=torch.bfloat16)
        options["device_map"] = options.get("device_map") or {"": device}
        options["state_dict"] = drawn.state_dict()
        return from_pretrained(model_class, None, config=config, **options)

    with mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(from_random)):
        yield


def measure_row(row: Any, device: torch.device, tiny: bool) -> dict[str, float]:
    """Return the peak bytes of each phase of a row of `memory_table.ROWS`."""
    from lever_grpo.training.memory.worst_case import run_worst_case

    with tempfile.TemporaryDirectory() as folder:
        random_models.save(row.model, Path(folder), weights=False, tiny=tiny)
        settings = [f"model.name={folder}", f"execution.memory_gb={row.memory_gb}"]
        config = composed(*row.overrides, *settings, *(_TINY_RUN if tiny else []))
        with random_weights(device):
            policy = ModelSource(config, None, has_media="_vl_" in row.model).policy(device)
    with _allocator_limit(device, row.memory_gb):
        prompt_tokens = 16 if tiny else row.prompt_tokens
        return run_worst_case(policy, TrainStrategy(policy, config), config, prompt_tokens)


@contextmanager
def _allocator_limit(device: torch.device, gigabytes: float) -> Iterator[None]:
    """Let torch reserve at most this much of a GPU within the block."""
    if device.type != "cuda":
        yield
        return
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(gigabytes / _total_gigabytes(device), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def _total_gigabytes(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).total_memory / 1e9


def describe_row(row: Any, device: torch.device, tiny: bool) -> tuple[str, bool]:
    """Measure a row, and return its peaks or its failure in words, and whether it failed."""
    if device.type == "cuda" and row.memory_gb > _total_gigabytes(device):
        return "not measured: this GPU is smaller", False
    try:
        peaks = measure_row(row, device, tiny)
    except Exception as error:  # the other rows may still work
        traceback.print_exc()
        return f"failed: {type(error).__name__}: {error}".splitlines()[0][:200], True
    fits = max(peaks.values()) <= row.memory_gb * 1e9
    sizes = ", ".join(f"{phase} {peak / 1e9:.3g} GB" for phase, peak in peaks.items())
    return sizes + ("" if fits else ": too much"), not fits


def main() -> None:
    """Print the table a row at a time, and exit with 1 if a row failed."""
    from benchmarks.memory_table import ROWS

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="tiny models and short answers")
    args, any_failed = parser.parse_args(), False
    print("| run | card | measured peaks |\n|---|---|---|", flush=True)
    for row in ROWS:
        with redirect_stdout(sys.stderr):  # libraries print notices, which would break the table
            outcome, failed = describe_row(row, args.device, args.tiny)
        print(f"| {row.name} | {row.memory_gb:g} GB | {outcome} |", flush=True)
        any_failed |= failed
        gc.collect()  # frees this row's model
    sys.exit(int(any_failed))


if __name__ == "__main__":
    main()
