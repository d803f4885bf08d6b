"""The keys and values of an episode's earlier turns, kept so that no turn is computed twice."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


class PrefixCache:
    """A tree of tokens, with each layer's keys and values in the order in which they were added.

    The weights must not change while it is in use.
    """

    def __init__(self) -> None:
        self.size = 0
        self.children: dict[tuple[int, Hashable], int] = {}  # from an index and a token to the next
        self._chunks: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # by layer

    def add(self, parent: int, tokens: Sequence[Hashable]) -> int:
        """Give the next indices to tokens that follow `parent`, and return the last index.

        The root is -1. A token that the tree has already takes up an index too, so that its keys
        can be appended with the others.
        """
        for token in tokens:
            parent = self.children.setdefault((parent, token), self.size)
            self.size += 1
        return self.size - 1

    def append(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Store a layer's keys and values of the latest tokens, each [tokens, heads, dim]."""
        self._chunks[layer].append((keys, values))

    def states(self, layer: int) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values of all tokens, each [size, heads, dim]."""
        keys, values = map(torch.cat, zip(*self._chunks[layer], strict=True))
        self._chunks[layer] = [(keys, values)]
        return keys, values
