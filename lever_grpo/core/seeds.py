"""Randomness as a function of what it is for, so that no generator's state needs saving."""

import hashlib
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def digest(*parts: object) -> str:
    """A stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def derive_seed(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)


def random_for(*parts: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*parts))


@contextmanager
def seeded_globals(*parts: object) -> Iterator[None]:
    """For a user's function that draws from Python's, NumPy's or torch's own generator."""
    import torch

    seed, states = derive_seed(*parts) % 2**32, (random.getstate(), np.random.get_state())
    with torch.random.fork_rng(devices=[]):
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def deal(items: Sequence[Item], sizes: Mapping[str, int], seed: int) -> dict[str, list[Item]]:
    """Shuffle generated sample data into splits of these sizes."""
    order = iter(random_for(seed, "sample data").permutation(len(items)))
    return {name: [items[i] for i in islice(order, size)] for name, size in sizes.items()}
