"""How many bytes a language model needs: for its weights, and for each token of a pass."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from lever_grpo.models.layers import decoder_blocks
from lever_grpo.policies.language.attention import attention_windows, head_counts
from lever_grpo.policies.language.backend import Backend
from lever_grpo.rendering.tokens import Rendered

# Recurrent layers, which only the plain path runs, pad their input to chunks of 64 tokens.
_PROBE_LENGTHS = {"packed": (4, 12), "plain": (63, 127)}


@dataclass(frozen=True)
class WeightSizes:
    """The bytes in a model's weights, which have to be counted before it is sharded."""

    weights: int
    trainable: int  # the part of `weights` that trains, which is float32
    head: int  # the output layer's weights, if they train
    largest_unit: int  # that sharding gathers at once: a decoder layer, or all that is in none


@dataclass(frozen=True)
class Footprint(WeightSizes):
    """A model's sizes in bytes, and the dimensions that they grow with."""

    saved_per_token: float  # by all layers together, for the backward pass
    saved_per_pass: float  # whatever the number of tokens: weights cast to half precision
    windows: list[int | None]  # of each layer
    hidden_size: int
    vocabulary: int
    query_heads: int
    key_heads: int
    head_bytes: int  # of one head's key or value

    @property
    def layers(self) -> int:
        """The number of decoder layers."""
        return len(self.windows)

    def cache(self, tokens: int, windowed: bool = False) -> int:
        """Return the bytes of this many tokens' keys and values, in all layers or their windows."""
        held = (min(tokens, window) if window and windowed else tokens for window in self.windows)
        return 2 * self.key_heads * self.head_bytes * sum(held)


def weight_sizes(model: Any) -> WeightSizes:
    """Count a model's weights."""
    blocks = [_bytes(layer.parameters()) for layer in decoder_blocks(model)]
    head = model.get_output_embeddings()
    return WeightSizes(
        weights=_bytes(chain(model.parameters(), model.buffers())),
        trainable=_bytes(weight for weight in model.parameters() if weight.requires_grad),
        head=_bytes(weight for weight in head.parameters() if weight.requires_grad),
        largest_unit=max(_bytes(model.parameters()) - sum(blocks), *blocks, 0),
    )


def measure_footprint(backend: Backend, sizes: WeightSizes) -> Footprint:
    """Measure a model by two short passes, whose difference gives the cost of a token."""
    config = backend.head.model.config.get_text_config()
    short, long = _PROBE_LENGTHS["packed" if backend.shares_prompts else "plain"]
    of_short, of_long = (_saved_bytes(backend, length) for length in (short, long))
    per_token = (of_long - of_short) / (long - short)
    heads, key_heads, head_size = head_counts(config)
    return Footprint(
        **vars(sizes),
        saved_per_token=per_token,
        saved_per_pass=max(of_short - short * per_token, 0),
        windows=attention_windows(config) or [None] * config.num_hidden_layers,
        hidden_size=config.hidden_size,
        vocabulary=config.vocab_size,
        query_heads=heads,
        key_heads=key_heads,
        head_bytes=head_size * backend.precision.weights.itemsize,
    )


def _bytes(weights: Iterable[Tensor]) -> int:
    """Return the size of weights. Those that train will be float32, whatever they load as."""
    return sum(w.numel() * (4 if w.requires_grad else w.element_size()) for w in weights)


def _saved_bytes(backend: Backend, length: int) -> int:
    """Add up what a pass over one completion saves for its backward pass, without keeping it."""
    model, total = backend.head.model, 0
    seen = WeakSet(weight.untyped_storage() for weight in model.parameters())

    def count(tensor: Tensor) -> None:
        nonlocal total
        # Sharding gathers a layer's weights into new memory, and frees that again.
        is_weight = any(isinstance(x, nn.Parameter) for x in (tensor, tensor._base))
        if not is_weight and (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            total += storage.nbytes()

    # The gradient may have to reach the embeddings, as it does to train a connector.
    hook = model.get_input_embeddings().register_forward_hook(lambda *a: a[2].requires_grad_())
    counting = torch.autograd.graph.saved_tensors_hooks(count, torch.as_tensor)  # never unpacked
    with hook, torch.enable_grad(), counting:
        token = min(20, model.config.get_text_config().vocab_size - 1)  # no medium's placeholder
        backend.compute_logprobs([Rendered(tokens=(token,))], [[(token,) * length]], 1.0)
    return total
