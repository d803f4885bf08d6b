"""Checkpoint files: tensors and plain values, which load without running any code."""

import pickle
from pathlib import Path
from typing import Any

import torch

from lever_grpo.data.files import check_version, replacing
from lever_grpo.errors import UserError

FORMAT_VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)
        except RuntimeError as error:  # torch hides a failed write behind a complaint of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load(path: Path, with_values: bool = True) -> dict[str, Any] | None:
    """Without values, its tensors have shapes alone and take no memory."""
    if not path.exists():
        return None
    try:
        state: dict[str, Any] = torch.load(
            path, "cpu" if with_values else "meta", weights_only=True, mmap=not with_values
        )
    except (OSError, EOFError, RuntimeError, KeyError, pickle.UnpicklingError):
        raise UserError(f"{path} is damaged. Delete it to run that stage from its start.") from None
    check_version(state, FORMAT_VERSION, path)
    return state
