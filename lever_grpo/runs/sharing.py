"""Which settings decide a run's results, and how runs that begin alike share that beginning."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lever_grpo.config.keys import INCIDENTAL, flatten, is_within
from lever_grpo.config.parse import with_defaults
from lever_grpo.data import files
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder

_OF_GRPO = ("grpo", "advantage", "clip", "kl", "lr", "curriculum", "selector.freeze_backbone")


def deciding(settings: Mapping[str, Any], without: Sequence[str] = ()) -> dict[str, Any]:
    flat = flatten(settings)
    return {key: flat[key] for key in flat if not is_within(key, (*INCIDENTAL, *without))}


def share_beginning(folder: RunFolder, sweep: Path) -> RunFolder | None:
    """Copy all that precedes GRPO from another job of the sweep, if one has done just the same."""
    own = _start(folder)
    for other in map(RunFolder, sorted(sweep.iterdir())):
        try:
            if other.path != folder.path and _has_begun(other) and _start(other) == own:
                _copy_beginning(other, folder)
                return other
        except UserError:  # not a run that can be read
            continue
    return None


def _start(folder: RunFolder) -> object:
    record = folder.record()
    settings = with_defaults(record["config"])
    data = [record.get(key) for key in ("data_fingerprint", "files")]
    return deciding(settings, _OF_GRPO), settings["doctor"], settings["grpo"]["group_size"], data


def _has_begun(folder: RunFolder) -> bool:
    """Whether what precedes GRPO is whole. That job may still be running."""
    pretrained = (folder.path / "predictions" / "pretrain.test.jsonl").exists()
    return pretrained or folder.checkpoint("grpo").exists()


def _copy_beginning(source: RunFolder, target: RunFolder) -> None:
    """In the order in which a run writes them, so that an interrupted copy can be resumed."""
    steps = [line for line in source.logged_steps() if line["stage"] == "pretrain"]
    files.write_jsonl(target.metrics, steps)
    for pattern in ("checkpoints/groups.json", "checkpoints/pretrain.pt", "predictions/*.jsonl"):
        for path in source.path.glob(pattern):
            if not path.name.startswith("grpo."):
                with files.replacing(target.path / path.relative_to(source.path)) as draft:
                    shutil.copy(path, draft)
