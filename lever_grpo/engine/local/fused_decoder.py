"""The layers of Llama-like models without gradient, in a third of the model's own operations.

On a CPU, a decoding step's many small operations cost as much as its matrix products. Here the
activation, the gate and the residuals go with the products, and no module is called but the norms
of Qwen3. It needs no compiler. Axes: n tokens, d head size.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lever_grpo.models.packed_linear import Linear
from lever_grpo.policies.language.packed_backend import Layout

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_PROJECTIONS = {
    "self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp": ("gate_proj", "up_proj", "down_proj"),
}


def can_fuse(text_model: Any, linears: Mapping[nn.Module, object]) -> bool:
    """Say whether `FusedDecoder` computes this model, given copies of these linear layers."""
    model_class = type(text_model)
    return (
        model_class.__module__.startswith("transformers.models.")  # and not a model's own code
        and model_class.__name__.removesuffix("Model") in _FAMILIES
        and text_model.config.hidden_act == "silu"
        and all(
            isinstance(linears.get(part), Linear)
            for layer in text_model.layers
            for part in _projections(layer)
        )
    )


class FusedDecoder:
    """Runs tokens through the layers, as the text model's forward would."""

    def __init__(self, text_model: Any, linears: Mapping[nn.Module, Linear]) -> None:
        self.rotary, self.norm = text_model.rotary_emb, text_model.norm
        self.layers = [
            _FusedLayer(index, layer, linears) for index, layer in enumerate(text_model.layers)
        ]

    def __call__(self, hidden: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """Return the last hidden states, [n, hidden], from the embeddings and positions, [1, n]."""
        cos, sin = (values[0, :, None] for values in self.rotary(hidden, positions))  # [n, 1, d]
        first, second = sin.chunk(2, dim=-1)
        signed_sin = torch.cat([-first, second], dim=-1)  # so that a roll can rotate the halves
        for layer in self.layers:
            hidden = layer(hidden, cos, signed_sin, layout)
        normed: Tensor = self.norm(hidden)
        return normed


class _FusedLayer:
    """One decoder layer, with all that it reads of the module looked up beforehand."""

    def __init__(self, index: int, layer: Any, linears: Mapping[nn.Module, Linear]) -> None:
        attention = layer.self_attn
        self.index = index
        self.scale, self.head_size = attention.scaling, attention.head_dim
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = (
            linears[part] for part in _projections(layer)
        )
        self.head_norms = (
            (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        )
        self.before_attention, self.before_mlp = (
            (norm.weight.shape, norm.weight, norm.variance_epsilon)
            for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        )

    def __call__(self, hidden: Tensor, cos: Tensor, signed_sin: Tensor, layout: Layout) -> Tensor:
        normed = torch.rms_norm(hidden, *self.before_attention)
        by_head = len(hidden), -1, self.head_size
        query, key, value = (linear(normed).view(by_head) for linear in (self.q, self.k, self.v))
        if self.head_norms:
            query, key = self.head_norms[0](query), self.head_norms[1](key)
        both = torch.cat([query, key], dim=1)
        both = both.roll(self.head_size // 2, -1).mul_(signed_sin).addcmul_(both, cos)
        query, key = both.tensor_split([query.shape[1]], dim=1)
        attended = layout.attend(self.index, query, key, value, self.scale)
        hidden = self.o.plus(attended.flatten(1), hidden)
        normed = torch.rms_norm(hidden, *self.before_mlp)
        return self.down.plus(self.up.times(normed, self.gate.silu(normed)), hidden)


def _projections(layer: Any) -> list[Any]:
    return [
        getattr(getattr(layer, block), name)
        for block, names in _PROJECTIONS.items()
        for name in names
    ]
