"""Decoding on a GPU: the Triton kernel, compiled layers, and a CUDA graph for the whole step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lever_grpo.engine.local.draw import Choices, Draw, Drawn
from lever_grpo.engine.local.graphs import DecodingGraphs
from lever_grpo.engine.local.kv_cache import KVCache
from lever_grpo.engine.local.model_runner import Batch, ModelRunner
from lever_grpo.engine.local.paged_kernel import paged_attention
from lever_grpo.engine.local.sequence import Sequence
from lever_grpo.models.decoding_weights import replaced_forwards
from lever_grpo.models.layers import decoder_blocks
from lever_grpo.policies.language.packed_backend import Layout, PackedBackend
from lever_grpo.policies.memory_plan import SamplingLimits


@dataclass
class KernelAttention:
    """The layout of a decoding step, with the arguments of `PagedAttention`."""

    cache: KVCache
    windows: list[int | None]
    tables: Tensor
    lengths: Tensor

    def of_layer(self, layer: int) -> Callable[..., Tensor]:
        """Return one layer's attention, as a function of the query, key, value and scale."""
        where = self.cache.addresses[layer], self.tables, self.lengths
        return partial(paged_attention, *where, self.cache.page_size, self.windows[layer] or 0)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self.of_layer(layer)(query, key, value, scale)


class GpuRunner(ModelRunner):
    """A model runner that decodes with the kernel, and with graphs and compiled layers if asked."""

    def __init__(
        self,
        backend: PackedBackend,
        draw: Draw,
        limits: SamplingLimits,
        records: bool,
        compiles: bool,
    ) -> None:
        super().__init__(backend, draw, limits)
        self.records = records
        self.compiles = compiles
        self._graphs: DecodingGraphs | None = None
        self._addresses: list[int] = []  # of the weights that the graphs read
        self._layers = decoder_blocks(backend.text_model)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Keep the graphs, unless a weight has moved, as sharding or a stage's end makes it."""
        with super().awake():
            model = self.backend.model
            copies = (x for forward in self._forwards.values() for x in vars(forward).values())
            tensors = chain(model.parameters(), model.buffers(), filter(torch.is_tensor, copies))
            addresses = [tensor.data_ptr() for tensor in tensors]
            if addresses != self._addresses:
                self._graphs = None
                self._addresses = addresses
            yield

    def decode(self, sequences: list[Sequence], steps: int) -> Drawn:
        self.cache.update_addresses()
        if not self.records:
            return super().decode(sequences, steps)
        batch = self.batch_of(sequences, self.tuning.steps_between_checks)
        if self._graphs is None:
            self._graphs = DecodingGraphs(self.decoding_step, batch, self.limits)
        return self._graphs.run(batch, steps)

    def decoding_step(self, batch: Batch) -> Drawn:
        compiled = {
            layer: partial(_run_compiled, type(layer).forward, layer, index)
            for index, layer in enumerate(self._layers if self.compiles else ())
        }
        with replaced_forwards(compiled):
            return super().decoding_step(batch)

    def _layout(self, batch: Batch) -> Layout:
        return KernelAttention(self.cache, self.backend.windows, batch.tables, batch.lengths)

    def _choose(self, logits: Tensor, choices: Choices) -> Drawn:
        return (_compiled_draw if self.compiles else Draw.__call__)(self.draw, logits, choices)


def _run_compiled(
    forward: Any,
    layer: nn.Module,
    index: int,
    *inputs: Any,
    layout: KernelAttention,
    **options: Any,
) -> Any:
    return _compiled_layer(forward, layer, *inputs, attend=layout.of_layer(index), **options)


@torch.compile
def _compiled_layer(forward: Any, layer: nn.Module, *inputs: Any, **options: Any) -> Any:
    """Run a decoder layer. Its weights are inputs, so one compilation serves all that are alike."""
    return forward(layer, *inputs, **options)


_compiled_draw = torch.compile(Draw.__call__)
