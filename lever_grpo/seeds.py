"""Randomness as a function of what it is for, so that no generator's state needs saving."""

import hashlib
import json

import numpy as np


def digest(*parts: object) -> str:
    """A stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def derive_seed(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)


def random_for(*parts: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*parts))
