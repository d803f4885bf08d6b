"""The checkpoints of single GRPO steps, which a run keeps for export, evaluation and branches."""

import re
from pathlib import Path
from typing import Literal

from lever_grpo.data.files import remove
from lever_grpo.errors import UserError
from lever_grpo.runs import checkpoints
from lever_grpo.runs.folder import RunFolder

StepName = int | Literal["last"]


def kept_path(folder: RunFolder, step: int) -> Path:
    """Return where the checkpoint of a step is kept, if it is."""
    return folder.checkpoint(f"grpo-{step}")


def kept_steps(folder: RunFolder) -> list[int]:
    """Return the steps that have a kept checkpoint, in order."""
    names = (path.name for path in folder.path.glob("checkpoints/grpo-*.pt"))
    return sorted(
        int(match[1]) for name in names if (match := re.fullmatch(r"grpo-(\d+).pt", name))
    )


def drop_oldest(folder: RunFolder, keep: int | None) -> None:
    """Delete all but the latest `keep` of the kept checkpoints. None keeps them all."""
    for step in kept_steps(folder)[:-keep] if keep else ():
        remove(kept_path(folder, step))
        remove(kept_path(folder, step).with_suffix(".shards"))


def find_step(folder: RunFolder, step: StepName) -> tuple[int, Path]:
    """Return a step's number and checkpoint: a kept one, or the one that a resume would take."""
    folder.record()  # so that a folder which is no run's is named as that
    by_callback = folder.path.glob("checkpoints/grpo/*.ckpt")  # ModelCheckpoint's
    paths = {checkpoints.steps_done(path): path for path in by_callback}
    paths |= {number: kept_path(folder, number) for number in kept_steps(folder)}
    if (latest := folder.checkpoint("grpo")).exists():
        paths.setdefault(checkpoints.steps_done(latest), latest)
    number = max(paths, default=0) if step == "last" else step
    if number not in paths:
        present = ", ".join(map(str, sorted(paths))) or "none"
        raise UserError(
            f"{folder.path} has no checkpoint of GRPO's step {step}. It has: {present}. "
            "checkpoint.every_steps and checkpoint.keep say which steps a run keeps."
        )
    return number, paths[number]
