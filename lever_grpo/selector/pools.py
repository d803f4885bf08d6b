"""Pools of candidates, built alike for collecting, training, evaluating and predicting."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lever_grpo.config.selector import PoolKind
from lever_grpo.core.seeds import random_for
from lever_grpo.selector.bank import Bank, Query

_NEAREST_FRACTION = {"mixed": 0.75, "random": 0.0}
_SIMILARITIES_AT_ONCE = 2**24
_ALL_DIMS = slice(None)


class Pools:
    """A builder of candidate pools: a query's nearest neighbours in the bank, then random ids.

    `kind` sets the fraction that are neighbours, and whether text, image or both measure nearness.
    A query's `key` is the hash of its content, by which its duplicates in the bank are left out.
    """

    def __init__(self, bank: Bank, kind: PoolKind, size: int, seed: int) -> None:
        self.vectors = bank.vectors.contiguous()
        self.nearest_count = round(size * _NEAREST_FRACTION.get(kind, 1.0))
        self.parts = _similarity_slices(kind, bank.text_dim)
        self.chunk = max(_SIMILARITIES_AT_ONCE // len(self.vectors), 1)  # queries in a product
        self.size = size
        self.seed = seed
        self._ids_by_key: defaultdict[str, list[int]] = defaultdict(list)
        for position, key in enumerate(bank.keys()):
            self._ids_by_key[key].append(position)

    def size_for(self, key: str) -> int:
        """Return the pool size of the query with this key, which a small bank may limit."""
        return min(self.size, len(self.vectors) - len(self._ids_by_key.get(key, ())))

    def on_demand(self, vectors: Tensor, keys: Sequence[str]) -> Callable[[Query], Tensor]:
        """Return a function that gives a query's pool, and builds it when it is first needed.

        A query's id is its position in `vectors`, [queries, dim], and in `keys`. Few of a large
        bank's queries are ever used. Pools are built a whole chunk at a time, since the last digits
        of a matrix product depend on the other rows in it.
        """

        @cache
        def build_chunk(index: int) -> list[Tensor]:
            span = slice(index * self.chunk, (index + 1) * self.chunk)
            return self.build(vectors[span], keys[span])

        return lambda query: build_chunk(query.id // self.chunk)[query.id % self.chunk]

    def build(self, vectors: Tensor, keys: Sequence[str]) -> list[Tensor]:
        """Return a pool of bank ids, [candidates], for each query in `vectors`, [queries, dim].

        A pool follows from its query's content, and never holds the query or a duplicate of it.
        """
        rankings = [self.nearest(vectors, keys, self.nearest_count, part) for part in self.parts]
        per_query = zip(*rankings, strict=True)
        interleaved = (chain(*zip(*by_part, strict=True)) for by_part in per_query)
        nearest = (list(dict.fromkeys(ids))[: self.nearest_count] for ids in interleaved)
        return [self._fill_randomly(ids, key) for ids, key in zip(nearest, keys, strict=True)]

    def nearest(
        self, vectors: Tensor, keys: Sequence[str], count: int, part: slice = _ALL_DIMS
    ) -> Iterator[list[int]]:
        """Yield each query's `count` nearest bank ids, nearest first, without its duplicates.

        `vectors` is [queries, dim], and only the dimensions in `part` count.
        """
        chunk = self.chunk
        for start in range(0, len(keys), chunk):
            similarity = vectors[start : start + chunk, part] @ self.vectors[:, part].T
            for row, key in zip(similarity, keys[start : start + chunk], strict=True):
                duplicates = self._ids_by_key.get(key, [])
                row[duplicates] = -torch.inf
                yield row.topk(min(count, len(row) - len(duplicates))).indices.tolist()

    def random(self, key: str, count: int, exclude: Sequence[int] = ()) -> list[int]:
        """Return up to `count` random bank ids, none in `exclude` or a duplicate of the query.

        The same seed and key always give the same ids.
        """
        excluded = [*exclude, *self._ids_by_key.get(key, [])]
        size = min(count + len(excluded), len(self.vectors))
        drawn = random_for(self.seed, "pool", key).choice(len(self.vectors), size, replace=False)
        return drawn[~np.isin(drawn, excluded)][:count].tolist()

    def _fill_randomly(self, ids: list[int], key: str) -> Tensor:
        """Return `ids` followed by enough random bank ids to make a full pool."""
        return torch.tensor(ids + self.random(key, self.size - len(ids), ids), dtype=torch.long)


def _similarity_slices(kind: PoolKind, text_dim: int | None) -> list[slice]:
    """Return the slices of a vector (all, text, image) whose neighbours take turns in a pool."""
    if text_dim is None:
        return [_ALL_DIMS]
    text, image = slice(text_dim), slice(text_dim, None)
    by_kind = {"nearest_text": [text], "nearest_image": [image], "mixed": [_ALL_DIMS, text, image]}
    return by_kind.get(kind, [_ALL_DIMS])
