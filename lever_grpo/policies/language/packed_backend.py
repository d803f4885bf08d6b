"""The fast path: a prompt is computed once for its whole group, in sampling and in training.

The model runs as it is, but for an attention function that hands its work to a `layout`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from lever_grpo.models.decoding_weights import DecodingWeights
from lever_grpo.models.flash_kernels import FlashKernel
from lever_grpo.models.precision import Precision
from lever_grpo.models.vision.families import Positions
from lever_grpo.policies.language.attention import attention_windows
from lever_grpo.policies.language.backend import Backend
from lever_grpo.policies.language.head import Head
from lever_grpo.policies.language.media_encoder import ExpandedPrompts, MediaEncoder
from lever_grpo.policies.language.packing import Packing
from lever_grpo.policies.language.shared_attention import SharedAttention
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Completions, Rendered

ATTENTION = "lever_grpo_shared"


class Layout(Protocol):
    """Knows which keys each query of a pass may attend to: those of a packed row, or of pages."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Compute one layer's attention. The inputs and the result are [tokens, heads, dim]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Hand a layer's attention to the pass's layout, in the form that transformers calls.

    A layer that is compiled whole, for decoding, is given its own `attend`.
    """
    attend = options.get("attend")
    if "layout" in options:
        attend = partial(_attend_by_layout, options["layout"], module)
    if attend is None:  # so the model still works for anyone who calls it as usual
        return _SDPA(module, query, key, value, attention_mask, **options)
    if options.get("s_aux") is not None or options.get("softcap"):
        raise TypeError("its attention has sinks or capped scores")
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(q, k, v, options.get("scaling") or query.shape[-1] ** -0.5)[None], None


@torch.compiler.disable
def _attend_by_layout(layout: Layout, module: Any, *states: Any) -> Tensor:
    """Attend outside any compiled code, which would depend on the layer's index and the lengths."""
    return layout.attend(module.layer_idx, *states)


_SDPA = AttentionInterface()["sdpa"]
AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])


class PackedBackend(Backend):
    """Runs a model on one packed row of tokens, which holds each prompt once."""

    batches_media = chunks_head = shares_prompts = True
    flash: type[FlashKernel] | None = None  # the device's kernel, if it has passed its check

    def __init__(self, head: Head, renderer: Renderer, precision: Precision) -> None:
        super().__init__(head, renderer, precision)
        model = self.model
        self.windows = attention_windows(model.config) or []
        self.encoder = (
            MediaEncoder(model, renderer, precision.weights) if renderer.processor else None
        )
        self.text_model = (
            self.encoder.family.text_model(model) if self.encoder else model.base_model
        )
        self.decoding_weights = DecodingWeights()

    def _predicting_states(
        self, prompts: Sequence[Rendered], completions: Completions, one_pass: bool
    ) -> Tensor:
        device = self.model.device
        expanded = self.expand(prompts)
        packing = Packing(expanded, completions, device)
        layout = SharedAttention(packing, self.windows, self.head.tuning, self.flash)
        inputs = self.embed(torch.tensor([packing.tokens], device=device), expanded.features)
        hidden = self.run(inputs, self.position_ids(packing.positions), layout)
        return hidden.index_select(0, packing.logit_indices)

    def expand(self, prompts: Sequence[Rendered]) -> ExpandedPrompts:
        """Return the prompts as the text model reads them, with their media encoded."""
        if self.encoder:
            return self.encoder.expand_placeholders(prompts)
        return ExpandedPrompts.of_text(prompts)

    def embed(self, tokens: Tensor, features: Tensor | None = None) -> dict[str, Any]:
        """Return the text model's arguments for a row of expanded tokens, [1, row]."""
        if self.encoder and features is not None:
            return self.encoder.text_inputs(tokens, features)
        return {"inputs_embeds": self.model.get_input_embeddings()(tokens)}

    def position_ids(self, positions: Positions) -> Tensor:
        """Return a row's positions as the text model takes them: [1, row], or [axes, 1, row]."""
        axes = max(map(len, positions))  # a text alone has one, which stands for all
        alike = [position * (axes // len(position)) for position in positions]
        ids = torch.tensor(alike, device=self.model.device).T
        return ids if axes == 1 else ids[:, None]

    def run(self, inputs: dict[str, Any], position_ids: Tensor, layout: Layout) -> Tensor:
        """Run the decoder layers, attending by `layout`. Return their output, [tokens, hidden]."""
        unused_mask = position_ids.new_ones((1, 1, 1, 1), dtype=torch.bool)  # stops one being built
        output = self.text_model(
            **inputs,
            position_ids=position_ids,
            attention_mask=unused_mask,
            use_cache=False,
            layout=layout,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden
