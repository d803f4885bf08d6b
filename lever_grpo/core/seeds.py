"""Hashes, seeds and random generators derived from values, such as the run's seed and the step.

The same values give the same random numbers, so no generator's state needs saving.
"""

import hashlib
import json
import random
import sys
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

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


class SeededGlobals:
    """Gives the global generators of Python, NumPy and torch (CPU) a state of its own in a block.

    This makes a user's function reproducible when it draws from one of them. The state follows from
    `parts`, and goes on where it was if the block is entered again.
    """

    def __init__(self, *parts: object) -> None:
        self._seed = derive_seed(*parts) % 2**32
        self._own: dict[str, Any] = {}
        self._outer: dict[str, Any] = {}

    def __enter__(self) -> None:
        for name, (get_state, set_state, seed) in _global_generators().items():
            self._outer[name] = get_state()
            set_state(self._own[name]) if name in self._own else seed(self._seed)

    def __exit__(self, *_: object) -> None:
        for name, (get_state, set_state, _seed) in _global_generators().items():
            if name in self._outer:
                self._own[name] = get_state()
                set_state(self._outer.pop(name))


def _global_generators() -> dict[str, Any]:
    """Return how to read, write and seed each generator. torch's counts once it is imported."""
    generators = {
        "python": (random.getstate, random.setstate, random.seed),
        "numpy": (np.random.get_state, np.random.set_state, np.random.seed),
    }
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    in_torch = {"torch": (torch.get_state, torch.set_state, torch.manual_seed)} if torch else {}
    return generators | in_torch


def random_split(
    items: Sequence[Item], sizes: Mapping[str, int], seed: int
) -> dict[str, list[Item]]:
    """Shuffle generated sample data, and cut it into disjoint named splits of the given sizes."""
    order = iter(random_for(seed, "sample data").permutation(len(items)))
    return {name: [items[i] for i in islice(order, size)] for name, size in sizes.items()}
