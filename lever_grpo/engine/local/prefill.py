"""A pass over prompts: their tokens in one row, attending to each other and to cached pages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lever_grpo.engine.local.kv_cache import KVCache, Slots
from lever_grpo.engine.local.scheduler import Prefill
from lever_grpo.engine.local.sequence import Sequence
from lever_grpo.models.vision.families import Positions
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.policies.language.span_attention import Span, SpanAttention

_GATHERED_FOR_A_TOKEN = 8  # earlier tokens, whose gathered keys take as much as computing one


class Chunk(NamedTuple):
    """The tokens of a sequence that one pass computes."""

    sequence: Sequence
    span: slice


def passes(prefills: list[Prefill], size: int) -> Iterator[list[Chunk]]:
    """Cut prefills, in their order, into passes that take the memory of about `size` tokens."""
    chunks: list[Chunk] = []
    used = 0
    for prefill in prefills:
        length = prefill.sequence.length
        for start in range(prefill.start, length, size):
            end = min(start + size, length)
            cost = end - start + start // _GATHERED_FOR_A_TOKEN
            if chunks and used + cost > size:
                yield chunks
                chunks = []
                used = 0
            chunks.append(Chunk(prefill.sequence, slice(start, end)))
            used += cost
    yield chunks


class PrefillPass:
    """The inputs and the attention of a pass over some chunks."""

    def __init__(self, chunks: list[Chunk], backend: PackedBackend, cache: KVCache) -> None:
        self.chunks = chunks
        self.backend = backend
        self.cache = cache
        slots = [self._slots_of(chunk) for chunk in chunks]
        new = [slot for chunk, own in zip(chunks, slots, strict=True) for slot in own[chunk.span]]
        # Attention gets the row's keys, and after them those that only the cache has.
        index_of = {slot: index for index, slot in enumerate(new)}
        spans = []
        for chunk, own in zip(chunks, slots, strict=True):
            indices = [index_of.setdefault(slot, len(index_of)) for slot in own]
            spans.append(Span(indices[: chunk.span.start], indices[chunk.span]))
        self._new = self._located(new)
        self._cached = self._located([*index_of][len(new) :])
        self._attention = SpanAttention(
            spans, range(len(new)), backend.windows, backend.head.tuning, backend.model.device
        )
        pairs = zip(chunks, spans, strict=True)
        # The places in the row whose states give a sequence's next token.
        self.ends = [span.tokens[-1] for x, span in pairs if x.span.stop == x.sequence.length]

    def inputs(self) -> tuple[dict[str, Any], Tensor]:
        """Return the text model's arguments, and its position ids."""
        tokens: list[int] = []
        positions: Positions = []
        features: list[Tensor] = []
        for sequence, span in self.chunks:
            prompt = sequence.owner.prompt
            own = (*prompt.tokens, *sequence.tokens)[span]
            if prompt.features is not None:
                earlier = sum(map(len, features))
                own = tuple(token if token >= 0 else token - earlier for token in own)
                features.append(prompt.features)
            tokens += own
            positions += sequence.positions()[span]
        device = self.backend.model.device
        joined = torch.cat(features).to(device) if features else None
        inputs = self.backend.embed(torch.tensor([tokens], device=device), joined)
        return inputs, self.backend.position_ids(positions)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Store one layer's keys and values, and attend. All tensors are [row, heads, dim]."""
        self.cache.write(layer, self._new, key, value)
        if len(self._cached.pages):
            key = torch.cat([key, self.cache.keys[layer][self._cached]])
            value = torch.cat([value, self.cache.values[layer][self._cached]])
        return self._attention.attend(layer, query, key, value, scale)

    def _slots_of(self, chunk: Chunk) -> list[int]:
        """Number the slots of a sequence's tokens up to the chunk's end, across all pages."""
        size = self.cache.page_size
        starts = (page * size for page in chunk.sequence.pages)
        return [slot for start in starts for slot in range(start, start + size)][: chunk.span.stop]

    def _located(self, slots: list[int]) -> Slots:
        numbers = self.cache.addresses.new_tensor(slots)
        return Slots(numbers // self.cache.page_size, numbers % self.cache.page_size)
