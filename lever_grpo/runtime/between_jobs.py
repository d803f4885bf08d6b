"""What one job of a sweep leaves in its process for the next, so that it is loaded only once."""

import gc
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_kept: dict[str, tuple[Hashable, Any]] | None = None  # by role; None outside a sweep


def begin_job() -> None:
    """Free what the previous job has left behind, apart from what `reused` keeps."""
    global _kept
    gc.collect()
    if _kept is None:
        _kept = {}
    if not gc.get_freeze_count():
        gc.freeze()  # so that later collections skip the libraries, which takes half a second


def end_sweep() -> None:
    """Let go of all that was kept."""
    global _kept
    _kept = None


def reused(role: str, key: Hashable, load: Callable[[], T]) -> T:
    """Return what `load` gives, or in a sweep what it last gave in this role for the same key."""
    if _kept is None:
        return load()
    if role in _kept and _kept[role][0] != key:
        del _kept[role]
        gc.collect()  # two models may not fit at once
    if role not in _kept:
        _kept[role] = key, load()
    kept: T = _kept[role][1]
    return kept
