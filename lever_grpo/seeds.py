"""Randomness as a function of what it is for, so that no generator's state needs saving."""

import hashlib
import json
from collections.abc import Mapping, Sequence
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


def deal(items: Sequence[Item], sizes: Mapping[str, int], seed: int) -> dict[str, list[Item]]:
    """Shuffle generated sample data into splits of these sizes."""
    order = iter(random_for(seed, "sample data").permutation(len(items)))
    return {name: [items[i] for i in islice(order, size)] for name, size in sizes.items()}
