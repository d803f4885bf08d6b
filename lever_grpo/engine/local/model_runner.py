"""The model runner, which computes what the scheduler has chosen: prompts, and decoding steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lever_grpo.engine.local import prefill
from lever_grpo.engine.local.draw import Choices, Draw, Drawn
from lever_grpo.engine.local.fused_decoder import FusedDecoder, can_fuse
from lever_grpo.engine.local.kv_cache import KVCache
from lever_grpo.engine.local.paged_attention import InPlaceAttention, PagedAttention
from lever_grpo.engine.local.pages import SCRATCH_PAGE
from lever_grpo.engine.local.scheduler import Prefill
from lever_grpo.engine.local.sequence import Sequence
from lever_grpo.policies.language.packed_backend import Layout, PackedBackend
from lever_grpo.policies.memory_plan import SamplingLimits


class Batch(NamedTuple):
    """The rows of a decoding step, which the step moves on in place for the next."""

    tokens: Tensor  # [rows, 1]: the newest, which no page holds yet
    positions: Tensor  # [rows, 1]: theirs, which after an image is not the length
    lengths: Tensor  # [rows, 1]: the tokens that the pages hold
    tables: Tensor  # [rows, pages]
    choices: Choices

    def tensors(self) -> list[Tensor]:
        """Return all of its tensors, in the order that `of_tensors` takes."""
        return [self.tokens, self.positions, self.lengths, self.tables, *self.choices]

    @classmethod
    def of_tensors(cls, tensors: list[Tensor]) -> "Batch":
        """Return the batch that has these tensors."""
        tokens, positions, lengths, tables, *choices = tensors
        return cls(tokens, positions, lengths, tables, Choices(*choices))


class ModelRunner:
    """Runs the model's own layers over the pages, with attention in PyTorch."""

    def __init__(self, backend: PackedBackend, draw: Draw, limits: SamplingLimits) -> None:
        self.backend = backend
        self.draw = draw
        self.limits = limits
        self.tuning = backend.head.tuning
        self.device = backend.model.device
        is_in_place = not self.tuning.is_gpu and backend.precision.weights == torch.float32
        self._attention = InPlaceAttention if is_in_place else PagedAttention
        layers = len(backend.windows)
        self.cache = KVCache(layers, self.tuning.page_size, self.device, is_in_place)
        self._forwards: Any = {}
        self._fused: FusedDecoder | None = None

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Put the model's present weights into their form for decoding, within the block."""
        backend = self.backend
        with backend.decoding_weights.in_use(self.draw.settings.max_new_tokens) as self._forwards:
            if can_fuse(backend.text_model, self._forwards):
                self._fused = FusedDecoder(backend.text_model, self._forwards)
            try:
                yield
            finally:
                self._forwards = {}
                self._fused = None

    def prefill(self, prefills: list[Prefill]) -> tuple[list[Sequence], Drawn]:
        """Fill these sequences' pages, and return them and their forks with a token for each."""
        states = []
        for chunks in prefill.passes(prefills, self.limits.pass_tokens):
            layout = prefill.PrefillPass(chunks, self.backend, self.cache)
            states.append(self._run_layers(*layout.inputs(), layout)[layout.ends])
        last_pages = [(x.sequence.pages[-1], fork.pages[-1]) for x in prefills for fork in x.forks]
        if copies := {target: source for source, target in last_pages if source != target}:
            self.cache.copy_pages([*copies.values()], [*copies])
        sequences = [sequence for x in prefills for sequence in (x.sequence, *x.forks)]
        origins = [index for index, x in enumerate(prefills) for _ in range(1 + len(x.forks))]
        logits = self.backend.head.logits(torch.cat(states))[origins]
        return sequences, self.draw(logits, self.draw.choices(sequences, steps=1))

    def decode(self, sequences: list[Sequence], steps: int) -> Drawn:
        """Return the next tokens of sequences that have the pages for this many."""
        batch = self.batch_of(sequences, steps)
        return Drawn.joined([self.decoding_step(batch) for _ in range(steps)], dim=1)

    def batch_of(self, sequences: list[Sequence], steps: int) -> Batch:
        """Return the inputs of these sequences' next decoding steps."""
        tables = np.full((len(sequences), max(len(x.pages) for x in sequences)), SCRATCH_PAGE)
        for table, sequence in zip(tables, sequences, strict=True):
            table[: len(sequence.pages)] = sequence.pages
        newest = [(x.tokens[-1], x.newest_position, x.length - 1) for x in sequences]
        columns = torch.tensor([*zip(*newest, strict=True)], device=self.device)[..., None]
        tokens, positions, lengths = columns
        on_device = torch.tensor(tables, device=self.device)
        return Batch(tokens, positions, lengths, on_device, self.draw.choices(sequences, steps))

    def decoding_step(self, batch: Batch) -> Drawn:
        """Draw a token for each row, and make it the row's newest. This never waits for a GPU."""
        inputs = self.backend.embed(batch.tokens.T)
        hidden = self._run_layers(inputs, batch.positions.T, self._layout(batch))
        drawn = self._choose(self.backend.head.logits(hidden), batch.choices)
        batch.tokens.copy_(drawn.tokens)
        batch.positions.add_(1)
        batch.lengths.add_(1)
        return drawn

    def _layout(self, batch: Batch) -> Layout:
        return self._attention(self.cache, self.backend.windows, batch.tables, batch.lengths)

    def _choose(self, logits: Tensor, choices: Choices) -> Drawn:
        return self.draw(logits, choices)

    def _run_layers(self, inputs: dict[str, Any], position_ids: Tensor, layout: Layout) -> Tensor:
        if self._fused:
            return self._fused(inputs["inputs_embeds"][0], position_ids, layout)
        return self.backend.run(inputs, position_ids, layout)
