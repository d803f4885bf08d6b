"""Keeping Python's garbage collector away from rows."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY = 1_000_000  # objects


@contextmanager
def collector_paused() -> Iterator[None]:
    """Rows hold no cycles, and searching millions of them again and again doubles the loading."""
    if gc.get_freeze_count():  # an earlier job's
        gc.unfreeze()
        gc.collect()
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY:
            gc.freeze()  # nor later; they are still freed once nothing refers to them
        if was_on:
            gc.enable()
