"""Each query's candidates. Collecting, training, evaluating and predicting all get them here."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lever_grpo.config.selector import PoolKind
from lever_grpo.core.seeds import random_for
from lever_grpo.policies.selector.bank import Bank, Query

_NEAREST_SHARE = {"mixed": 0.75, "random": 0.0}
_SIMILARITIES_AT_ONCE = 2**24
_WHOLE = slice(None)


class Pools:
    def __init__(self, bank: Bank, kind: PoolKind, size: int, seed: int) -> None:
        self.vectors = bank.vectors.contiguous()
        self.near_count = round(size * _NEAREST_SHARE.get(kind, 1.0))
        self.parts = _parts(kind, bank.text_dim)
        self.chunk = max(_SIMILARITIES_AT_ONCE // len(self.vectors), 1)  # queries
        self.size = size
        self.seed = seed
        self._copies: defaultdict[str, list[int]] = defaultdict(list)
        for position, key in enumerate(bank.keys()):
            self._copies[key].append(position)

    def size_for(self, key: str) -> int:
        return min(self.size, len(self.vectors) - len(self._copies.get(key, ())))

    def on_demand(self, vectors: Tensor, keys: Sequence[str]) -> Callable[[Query], Tensor]:
        """For the queries with these vectors, by their ids. Of a large bank's, few are ever used.

        A chunk is built whole, since the last digits of a product depend on its neighbours.
        """

        @cache
        def built(number: int) -> list[Tensor]:
            span = slice(number * self.chunk, (number + 1) * self.chunk)
            return self.build(vectors[span], keys[span])

        return lambda query: built(query.id // self.chunk)[query.id % self.chunk]

    def build(self, vectors: Tensor, keys: Sequence[str]) -> list[Tensor]:
        """A pool follows from its query's content, and never holds the query or a duplicate."""
        rankings = [self.nearest(vectors, keys, self.near_count, part) for part in self.parts]
        turns = (chain(*zip(*own, strict=True)) for own in zip(*rankings, strict=True))
        nearest = (list(dict.fromkeys(own))[: self.near_count] for own in turns)
        return [self._top_up(near, key) for near, key in zip(nearest, keys, strict=True)]

    def nearest(
        self, vectors: Tensor, keys: Sequence[str], count: int, part: slice = _WHOLE
    ) -> Iterator[list[int]]:
        """For each query, its `count` nearest in the whole bank, the nearest of all first."""
        chunk = self.chunk
        for start in range(0, len(keys), chunk):
            similarity = vectors[start : start + chunk, part] @ self.vectors[:, part].T
            for row, key in zip(similarity, keys[start : start + chunk], strict=True):
                copies = self._copies.get(key, [])
                row[copies] = -torch.inf
                yield row.topk(min(count, len(row) - len(copies))).indices.tolist()

    def random(self, key: str, count: int, besides: Sequence[int] = ()) -> list[int]:
        """Up to `count` from the whole bank."""
        banned = [*besides, *self._copies.get(key, [])]
        size = min(count + len(banned), len(self.vectors))
        drawn = random_for(self.seed, "pool", key).choice(len(self.vectors), size, replace=False)
        return drawn[~np.isin(drawn, banned)][:count].tolist()

    def _top_up(self, near: list[int], key: str) -> Tensor:
        return torch.tensor(near + self.random(key, self.size - len(near), near), dtype=torch.long)


def _parts(kind: PoolKind, text_dim: int | None) -> list[slice]:
    """The parts of a vector whose nearest neighbours take turns in filling a pool."""
    if text_dim is None:
        return [_WHOLE]
    text, image = slice(text_dim), slice(text_dim, None)
    by_kind = {"nearest_text": [text], "nearest_image": [image], "mixed": [_WHOLE, text, image]}
    return by_kind.get(kind, [_WHOLE])
