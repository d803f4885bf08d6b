"""Hashes, seeds and random generators derived from values, such as the run's seed and the step.

The same values give the same random numbers, so no generator's state needs saving.
"""

import hashlib
import json
import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def digest(*parts: object) -> str:
    """Return a SHA-256 hex digest of JSON-serialisable values, the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def derive_seed(*parts: object) -> int:
    """Return a 60-bit integer seed that depends only on `parts`."""
    return int(digest(*parts)[:15], 16)


def random_for(*parts: object) -> np.random.Generator:
    """Return a new NumPy generator whose seed depends only on `parts`."""
    return np.random.default_rng(derive_seed(*parts))


@contextmanager
def seeded_globals(*parts: object) -> Iterator[Callable[[], bool]]:
    """Seed the global generators of Python, NumPy and torch (CPU) from `parts`, then restore them.

    This makes a user's function reproducible when it draws from one of them. It yields a function
    that says whether anything has.
    """
    import torch

    def states() -> object:
        arrays = [np.random.get_state(), torch.get_rng_state().numpy()]
        return random.getstate(), pickle.dumps(arrays)

    seed = derive_seed(*parts) % 2**32
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        seeded = states()
        try:
            yield lambda: states() != seeded
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def random_split(
    items: Sequence[Item], sizes: Mapping[str, int], seed: int
) -> dict[str, list[Item]]:
    """Shuffle generated sample data, and cut it into disjoint named splits of the given sizes."""
    order = iter(random_for(seed, "sample data").permutation(len(items)))
    return {name: [items[i] for i in islice(order, size)] for name, size in sizes.items()}
