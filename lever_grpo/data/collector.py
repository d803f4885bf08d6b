"""Keeping Python's garbage collector away from rows, and from large imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY = 1_000_000  # objects
_has_frozen = False  # what a host program has frozen is its own affair


@contextmanager
def collector_paused() -> Iterator[None]:
    """Rows hold no cycles, and searching millions of them again and again doubles the loading."""
    global _has_frozen
    if _has_frozen:  # an earlier job's
        _has_frozen = False
        gc.unfreeze()
        gc.collect()
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY:
            gc.freeze()  # nor later; they are still freed once nothing refers to them
            _has_frozen = True
        if was_on:
            gc.enable()
