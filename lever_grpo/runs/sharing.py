"""The reuse of pretraining between a sweep's jobs."""

import shutil
from pathlib import Path

from lever_grpo.config.markers import GrpoOnly
from lever_grpo.config.parse import keys_with
from lever_grpo.data import files
from lever_grpo.errors import UserError
from lever_grpo.runs import checkpoints
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.migration.records import migrated
from lever_grpo.runs.result_settings import content_settings


def reuse_pretraining(folder: RunFolder, sweep: Path) -> RunFolder | None:
    """Copy all that precedes GRPO from a job of the sweep that had the same settings for it.

    Returns that job's folder, or None if there is no such job.
    """
    inputs = _inputs_before_grpo(folder)
    for other in map(RunFolder, sorted(sweep.iterdir())):
        try:
            is_ready = other.path != folder.path and _has_reached_grpo(other)
            if is_ready and _inputs_before_grpo(other) == inputs:
                _copy_before_grpo(other, folder)
                return other
        except UserError:  # not a run that can be read
            continue
    return None


def _inputs_before_grpo(folder: RunFolder) -> object:
    """Return the settings and data that decide everything a run does before GRPO."""
    record = folder.record()
    settings = migrated(record["config"])
    data = record.get("data_fingerprint"), record.get("identity"), record.get("models")
    shared = content_settings(settings, record.get("inputs", {}), without=keys_with(GrpoOnly))
    return shared, settings["doctor"], settings["grpo"]["group_size"], data


def _has_reached_grpo(folder: RunFolder) -> bool:
    """Return whether the run has written all that precedes GRPO. It may still be running."""
    pretrained = (folder.path / "predictions" / "pretrain.test.jsonl").exists()
    return pretrained or folder.checkpoint("grpo").exists()


def _copy_before_grpo(source: RunFolder, target: RunFolder) -> None:
    """Copy the metrics, checkpoints and predictions from before GRPO.

    They go in the order in which a run writes them, so that an interrupted copy can be resumed.
    """
    steps = [line for line in source.logged_steps() if line["stage"] == "pretrain"]
    files.write_jsonl(target.metrics, steps)
    for pattern in ("checkpoints/groups.json", "checkpoints/pretrain.pt", "predictions/*.jsonl"):
        for path in source.path.glob(pattern):
            if path.suffix == ".pt":
                checkpoints.copy(path, target.checkpoint("pretrain"))
            elif not path.name.startswith("grpo."):
                with files.atomic_write(target.path / path.relative_to(source.path)) as tmp:
                    shutil.copy(path, tmp)
