"""Making an export of one of a run's steps, or a merged model of an adapter's export."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock

from lever_grpo.config.files import default_cache_dir
from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.parse import parse
from lever_grpo.config.schema import Config
from lever_grpo.data.files import atomic_write
from lever_grpo.errors import UserError
from lever_grpo.recipes import recipe_for
from lever_grpo.runs import checkpoints
from lever_grpo.runs.export import Export, write_export
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.kept_steps import StepName, find_step, kept_path
from lever_grpo.runtime import console

_CPU = torch.device("cpu")
_ONE_PROCESS = {"accelerator": "cpu", "strategy": "single", "devices": 1, "num_nodes": 1}


def export_to(output: Path, run: str | Path, step: StepName | None, merge: bool) -> None:
    """Write a run's own export, or that of a step, to `output`. It runs on the CPU."""
    if step is not None and not merge:
        _write_step(RunFolder(run), step, output)
        return
    with exported(run, step) as export:
        config = _on_this_cpu(export.values)
        if merge and isinstance(config, LanguageConfig) and config.lora.r:
            _write_merged(export, config, output)
            return
        if merge:
            console.say("The run has no adapter, so there is nothing to merge.")
        with atomic_write(output) as draft:
            shutil.copytree(export.path, draft)


@contextmanager
def exported(run: str | Path, step: StepName | None) -> Iterator[Export]:
    """Yield a run's own export, or for a step one that lasts as long as the block."""
    if step is None:
        yield Export(run)
        return
    with tempfile.TemporaryDirectory() as scratch:
        _write_step(RunFolder(run), step, Path(scratch, "export"))
        yield Export(scratch)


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


def _write_merged(export: Export, config: LanguageConfig, output: Path) -> None:
    """Merge an adapter into its base in float32, and write the result in the base's precision."""
    from lever_grpo.recipes.model_source import ModelSource  # a selector needs no transformers

    if config.model.quantization:
        console.warn("The adapter was trained on a 4-bit base, and is merged into the original.")
    whole = config.model_copy(
        update={
            "lora": config.lora.model_copy(update={"r": 0}),
            "model": config.model.model_copy(update={"quantization": None}),
            "init_from": None,
        }
    )
    source = ModelSource(whole, export.path, today=export.date)
    policy = source.load(_CPU, trains=False)
    console.say("The adapter is merged, and the log-probs are unchanged in float32.")
    policy.model.to(source.hf_config.dtype or torch.float32)
    about = {"stage": export.stage, "data_fingerprint": export.fingerprint}
    write_export(output, policy.export, whole, about, export.date)


def _on_this_cpu(settings: dict[str, object]) -> Config:
    here = {"trainer": _ONE_PROCESS, "sampler": {"name": "local"}, "cache_dir": default_cache_dir()}
    return parse(settings | here)
