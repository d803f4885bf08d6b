"""Checkpoint files: tensors and plain values, which load without running any code.

A large checkpoint of a sharded run has its sharded tensors in a folder beside the file, with a part
from each rank. The file names that folder, and holds a reference in each such tensor's place.
"""

import pickle
import shutil
import uuid
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lever_grpo.data.files import atomic_write, check_version, remove
from lever_grpo.errors import UserError
from lever_grpo.runs.checkpoint_shards import read_shards, write_shards
from lever_grpo.runtime import ranks

_WHOLE_VERSION, FORMAT_VERSION = 1, 2  # a whole file stays readable by every release
_REFERENCE = "tensor_in_shards"
Allocate = Callable[[torch.Size, torch.dtype], Tensor]


def save(path: Path, state: dict[str, Any], shard_above_gb: float) -> None:
    """Write a checkpoint, whole or not at all. Every rank calls it.

    Sharded tensors are gathered into the one file, unless they come to more than `shard_above_gb`.
    """
    state = {("weights" if key == "state_dict" else key): x for key, x in state.items()}
    sharded: dict[str, DTensor] = {}

    def set_aside(value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        sharded[key := str(len(sharded))] = value
        return {
            _REFERENCE: key,
            "shape": list(value.shape),
            "like": torch.empty(0, dtype=value.dtype),
        }

    referring, folder = _mapped(state, set_aside), None
    if sum(x.numel() * x.element_size() for x in sharded.values()) > shard_above_gb * 1e9:
        folder = _shards_root(path) / ranks.on_rank_zero(lambda: uuid.uuid4().hex[:8])
        state = {"format_version": FORMAT_VERSION, "shards": folder.name, **referring}
        write_shards(folder, sharded)
    else:
        state = {"format_version": _WHOLE_VERSION, **_mapped(state, _gathered)}
    ranks.on_rank_zero(lambda: _replace(path, state, folder))


def load(path: Path, allocate: Allocate) -> dict[str, Any] | None:
    """Return the state in a checkpoint, on the CPU, or None if there is no such file.

    The file's own tensors are mapped, and take memory only as they are read. Those in shards are
    read into what `allocate` makes: a whole tensor, or this rank's shard of one.
    """
    if not path.exists():
        return None
    state = _load(path, allocate)
    return state | {"state_dict": state["weights"]}


def load_weights(path: Path) -> dict[str, Tensor]:
    """Return a checkpoint's weights, whole, without reading its optimiser."""
    state = _load(path, lambda shape, dtype: torch.empty(shape, dtype=dtype), only="weights")
    return dict(state["weights"])


def steps_done(path: Path) -> int:
    """Return the number of steps that a checkpoint's stage had made, without reading a tensor."""
    return int(_load(path, lambda shape, dtype: torch.empty(0), only="steps_done")["steps_done"])


def _load(path: Path, allocate: Allocate, only: str | None = None) -> dict[str, Any]:
    tensors: dict[str, Tensor] = {}

    def resolve(value: Any) -> Any:
        if not _is_reference(value):
            return value
        tensor = allocate(torch.Size(value["shape"]), value["like"].dtype)
        return tensors.setdefault(value[_REFERENCE], tensor)

    try:
        state: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=True)
        check_version(state, FORMAT_VERSION, path)
        shards = state.pop("shards", None)
        state.pop("state_dict", None)
        state = {only: state[only]} if only else state
        if shards:
            state = _mapped(state, resolve)
        if tensors:
            read_shards(_shards_root(path) / shards, tensors)
    except (OSError, EOFError, RuntimeError, KeyError, pickle.UnpicklingError):
        raise UserError(f"{path} is damaged. Delete it to run that stage from its start.") from None
    return state


def is_plain(value: Any) -> bool:
    """Say whether a value is made of tensors and plain values, which a checkpoint may hold."""
    if type(value) in (dict, OrderedDict):
        return is_plain([*value.items()])
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    return isinstance(value, Tensor) or type(value) in (str, bytes, int, float, bool, type(None))


def copy(source: Path, target: Path) -> None:
    """Copy a checkpoint, with any shards first, so that the file never names missing ones."""
    if _shards_root(source).is_dir():
        with atomic_write(_shards_root(target)) as draft:
            shutil.copytree(_shards_root(source), draft)
    with atomic_write(target) as draft:
        shutil.copy(source, draft)


def _replace(path: Path, state: dict[str, Any], shards: Path | None) -> None:
    """Write the file, and then delete all shards but the folder that it names."""
    state = state | {"state_dict": state["weights"]}  # as Lightning names them; stored once
    with atomic_write(path) as tmp, tmp.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch wraps the OSError of a failed write
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    root = _shards_root(path)
    for old in {*root.iterdir()} - {shards} if shards else [root]:
        remove(old)


def _shards_root(path: Path) -> Path:
    return path.with_suffix(".shards")


def _gathered(value: Any) -> Any:
    """Return a sharded tensor whole on rank 0 and as None elsewhere, and any other value as is."""
    if not isinstance(value, DTensor):
        return value
    whole = value.full_tensor()
    return whole.clone() if ranks.rank() == 0 else None  # without the last rank's padding


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and _REFERENCE in value


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return nested dictionaries with every other value, and every reference, changed."""
    if isinstance(value, dict) and not _is_reference(value):
        return dict(zip(value, map(partial(_mapped, change=change), value.values()), strict=True))
    return change(value)
