"""Garbage-collector tuning for a process that runs hundreds of commands."""

import gc

_count_frozen = gc.get_freeze_count


def freeze_live_objects():
    """Exclude every object that is alive now from later garbage collections.

    A full collection would otherwise walk the million objects of torch and transformers.
    """
    gc.collect()
    gc.freeze()
    # Every command asks for this count, which takes another walk over all of them.
    count = _count_frozen()
    gc.get_freeze_count = lambda: count
