"""Checkpoint files: tensors and plain values, which load without running any code."""

import pickle
from pathlib import Path
from typing import Any

import torch

from lever_grpo.data.files import check_version, replacing
from lever_grpo.errors import UserError

FORMAT_VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as draft:
        torch.save({"format_version": FORMAT_VERSION, **state}, draft)


def load(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, KeyError, pickle.UnpicklingError):
        raise UserError(f"{path} is damaged. Delete it to run that stage from its start.") from None
    check_version(state, FORMAT_VERSION, path)
    return state
