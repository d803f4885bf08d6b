"""Attention for a packed row, in which runs of tokens each see themselves and a prefix."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from lever_grpo.models.tuning import DeviceTuning
from lever_grpo.policies.language.attention import CausalAttention, length_buckets

_PADDING = -1


class Span(NamedTuple):
    """Tokens that attend causally to each other and to a prefix, all as indices of their keys."""

    prefix: list[int]
    tokens: list[int]


class SpanAttention:
    """The attention of one pass. `row` has the index of the key of each token that it computes."""

    def __init__(
        self,
        spans: Sequence[Span],
        row: Sequence[int],
        windows: Sequence[int | None],
        tuning: DeviceTuning,
        device: torch.device,
    ) -> None:
        self.windows = windows
        blocks = _blocks(spans)
        self._shapes = [(len(x), len(x[0].prefix), len(x[0].tokens)) for x in blocks]
        padded = [*chain(*blocks)]
        queries = [*chain(*(span.tokens for span in padded))]
        place_in_row = {index: place for place, index in enumerate(row)}
        place_in_queries = {index: place for place, index in enumerate(queries)}
        tensor = partial(torch.tensor, dtype=torch.long, device=device)
        self._queries = tensor([place_in_row.get(index, 0) for index in queries])
        self._keys = tensor([*chain(*(span.prefix + span.tokens for span in padded))]).clamp(min=0)
        self._outputs = tensor([place_in_queries[index] for index in row])
        self._attention = CausalAttention(max(sum(shape[1:]) for shape in self._shapes), tuning)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Compute one layer's attention, [row, heads, dim]. The keys are those that spans index."""
        query_counts = [spans * length for spans, _, length in self._shapes]
        key_counts = [spans * (prefix + length) for spans, prefix, length in self._shapes]
        # One gather serves all blocks, since its backward pass fills a tensor of the whole row.
        blocks = zip(
            query.to(value.dtype).index_select(0, self._queries).split(query_counts),
            key.to(value.dtype).index_select(0, self._keys).split(key_counts),
            value.index_select(0, self._keys).split(key_counts),
            strict=True,
        )
        outputs = []
        for (spans, *_), block in zip(self._shapes, blocks, strict=True):
            q, k, v = (states.unflatten(0, (spans, -1)).transpose(1, 2) for states in block)
            attended = self._attention(q, k, v, scale, self.windows[layer])
            outputs.append(attended.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._outputs)


def _blocks(spans: Sequence[Span]) -> list[list[Span]]:
    """Batch spans that have equally long prefixes and similar lengths, padded at the end.

    Attention is causal, so no real token sees the padding, and it needs no mask.
    """
    by_prefix = defaultdict(list)
    for span in spans:
        by_prefix[len(span.prefix)].append(span)
    blocks = []
    for alike in by_prefix.values():
        for bucket in length_buckets([len(span.tokens) for span in alike]):
            longest = len(alike[bucket[0]].tokens)
            members = (alike[i] for i in bucket)
            padding = [_PADDING] * longest
            blocks.append([Span(p, (tokens + padding)[:longest]) for p, tokens in members])
    return blocks
