"""Pausing Python's garbage collector while rows load, or a large package is imported."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Turn the cyclic garbage collector off inside the block.

    Rows hold no cycles, and searching them again and again makes loading half as long again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Freezing and unfreezing moves every object to the oldest generation, unsearched. That is
        # left undone in a host program that has frozen objects of its own.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
