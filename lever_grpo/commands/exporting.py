"""Making an export of one of a run's steps, or a merged model of an adapter's export."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from lever_grpo.config.files import default_cache_dir
from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.parse import parse
from lever_grpo.config.schema import Config
from lever_grpo.errors import UserError
from lever_grpo.recipes import recipe_for
from lever_grpo.runs import checkpoints
from lever_grpo.runs.export import Export, write_export
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.kept_steps import StepName, find_step, kept_path
from lever_grpo.runtime import console

_CPU = torch.device("cpu")
_ONE_PROCESS = {"accelerator": "cpu", "strategy": "single", "devices": 1, "num_nodes": 1}


def export_to(
    output: Path, run: str | Path, step: StepName | None, merge: bool, dtype: str = "float32"
) -> None:
    """Write a run's own export, or that of a step, to `output`. It runs on the CPU.

    A merged model is written in `dtype`.
    """
    with exported(run, step) as export:
        config = _on_this_cpu(export.values)
        if merge and isinstance(config, LanguageConfig) and config.lora.r:
            _write_merged(export, config, output, getattr(torch, dtype))
            return
        if merge:
            console.say("The run has no adapter, so there is nothing to merge.")
        copy = partial(shutil.copytree, export.path, dirs_exist_ok=True)
        write_export(output, copy, config, export.about)


@contextmanager
def exported(run: str | Path, step: StepName | None) -> Iterator[Export]:
    """Yield a run's own export, or for a step one that lasts as long as the block."""
    if step is None:
        yield Export(run)
        return
    with tempfile.TemporaryDirectory() as scratch:
        _write_step(RunFolder(run), step, Path(scratch, "export"))
        yield Export(scratch, run)


def lasting_export(run: str | Path, step: StepName) -> Path:
    """Return the export of a step that lies beside its checkpoint, and write it if it is missing.

    A run that starts from it needs it for as long as it may be resumed. Ranks and jobs share it.
    """
    folder = RunFolder(run)
    number, _ = find_step(folder, step)
    path = kept_path(folder, number).with_suffix(".export")
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            _write_step(folder, number, path)
    return path


def _write_step(folder: RunFolder, step: StepName, output: Path) -> None:
    number, path = find_step(folder, step)
    # As for a resume, so that the export has the run's first day.
    config = _on_this_cpu(folder.settings() | {"resume": str(folder.path)})
    weights = checkpoints.load_weights(path)
    policy = recipe_for(config).untrained(config, folder.record(), _CPU)
    with torch.no_grad():
        for name, weight in policy.trainable_state_dict().items():
            if name not in weights or weights[name].shape != weight.shape:
                raise UserError(f"{path} no longer fits the run's model: {name} differs.")
            weight.copy_(weights[name])
    about = {
        "stage": "grpo",
        "step": number,
        "data_fingerprint": folder.record()["data_fingerprint"],
    }
    write_export(output, policy.export, config, about)


def _write_merged(export: Export, config: LanguageConfig, output: Path, dtype: torch.dtype) -> None:
    """Merge an adapter, in float32, into its base as the run held that, and write the result."""
    from lever_grpo.recipes.model_source import ModelSource  # a selector needs no transformers

    in_full = {"lora": config.lora.model_copy(update={"r": 0}), "init_from": None}
    merging = config.model_copy(update=in_full)
    policy = ModelSource(merging, export.path, today=export.date).load(_CPU, trains=False)
    unquantised = config.model.model_copy(update={"quantization": None})
    whole = merging.model_copy(update={"model": unquantised})
    console.say("The adapter is merged, and the log-probs are unchanged in float32.")
    if dtype != torch.float32:
        console.warn(
            f"Rounding the merged weights to {dtype} loses the smaller part of the update."
        )
    policy.model.to(dtype)
    write_export(output, policy.export, whole, export.about | {"merged_rank": config.lora.r})


def _on_this_cpu(settings: dict[str, object]) -> Config:
    here = {"trainer": _ONE_PROCESS, "sampler": {"name": "local"}, "cache_dir": default_cache_dir()}
    return parse(settings | here)
