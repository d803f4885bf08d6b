"""The fast path: a prompt is computed once for its whole group, in sampling and in training.

The model runs as it is, but for an attention function that hands its work to a `layout`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from lever_grpo.policies.language.attention import attention_windows
from lever_grpo.policies.language.decoding.cuda_graph import ReplayedStep
from lever_grpo.policies.language.decoding.fused_decoder import FusedDecoder, can_fuse
from lever_grpo.policies.language.decoding.kv_cache import KVCache
from lever_grpo.policies.language.decoding.prefix_cache import PrefixCache
from lever_grpo.policies.language.decoding.token_sampler import TokenSampler
from lever_grpo.policies.language.decoding.weights import DecodingWeights
from lever_grpo.policies.language.head import Head, TokenLogprobs
from lever_grpo.policies.language.media_encoder import ExpandedPrompts, MediaEncoder
from lever_grpo.policies.language.packing import Packing
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Completions, Rendered

ATTENTION = "lever_grpo_shared"


class Layout(Protocol):
    """Knows which keys each query of a pass may attend to: a `Packing` or a `KVCache`."""

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Compute one layer's attention. The inputs and the result are [tokens, heads, dim]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Hand a layer's attention to the pass's layout, in the form that transformers calls."""
    layout: Layout | None = options.pop("layout", None)
    if layout is None:  # so the model still works for anyone who calls it as usual
        return _SDPA(module, query, key, value, attention_mask, **options)
    if options.get("s_aux") is not None or options.get("softcap"):
        raise TypeError("its attention has sinks or capped scores")
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    layer, scale = module.layer_idx, options.get("scaling") or query.shape[-1] ** -0.5
    return layout.attend(layer, q, k, v, scale, options["windows"][layer])[None], None


_SDPA = AttentionInterface()["sdpa"]
AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])


class PackedBackend:
    """Runs a model on one packed row of tokens, which holds each prompt once."""

    batches_media = chunks_head = shares_prompts = True
    uses_cuda_graphs = False

    def __init__(self, head: Head, renderer: Renderer) -> None:
        self.model = model = head.model
        self.head = head
        self.windows = attention_windows(model.config)
        self.encoder = MediaEncoder(model, renderer) if renderer.processor else None
        self.text_model = (
            self.encoder.family.text_model(model) if self.encoder else model.base_model
        )
        self.decoding_weights = DecodingWeights(self.text_model, model.get_output_embeddings())
        self._prefixes: PrefixCache | None = None

    @contextmanager
    def caching_prefixes(self) -> Iterator[None]:
        """Keep what `generate` computes within the block, for later prompts that begin with it."""
        self._prefixes = PrefixCache()
        try:
            yield
        finally:
            self._prefixes = None

    def pin_media(self, prompts: Sequence[Rendered]) -> None:
        """Keep the encodings of these prompts' media in the cache, for the coming update."""
        if self.encoder:
            self.encoder.cache.hold(medium for prompt in prompts for medium in prompt.media)

    def compute_logprobs(
        self,
        prompts: Sequence[Rendered],
        completions: Completions,
        temperature: float,
        one_pass: bool = False,
    ) -> TokenLogprobs:
        """Return the log-prob and entropy at every token of each prompt's completions."""
        packing, inputs = self._pack(prompts, completions)
        hidden = self._run(inputs, packing.positions, packing).index_select(
            0, packing.logit_indices
        )
        return self.head.from_hidden(hidden, packing.targets, temperature)

    def generate(
        self,
        prompts: Sequence[Rendered],
        count: int,
        sampler: TokenSampler,
        to_score: Completions = (),
    ) -> TokenLogprobs | None:
        """Run the model until the token sampler is done, and return the log-probs of `to_score`."""
        with self.decoding_weights.in_use(sampler.limit) as linears, self._forgetting_on_error():
            fused = None
            if can_fuse(self.text_model, linears):
                fused = FusedDecoder(self.text_model, linears, self.windows or [])
            cache, logits, log_probs = self.prefill(prompts, count, sampler.limit, to_score, fused)
            decode = partial(self.decode, cache, fused=fused)
            step = ReplayedStep(decode, self.uses_cuda_graphs and logits.is_cuda)
            while sampler.choose(logits):
                if self._prefixes and len(sampler.rows) < len(cache.rows):
                    cache.save(sampler.tokens_of({*cache.rows} - {*sampler.rows}))
                if cache.advance(sampler.rows):
                    step.forget()
                logits = step(sampler.newest)
            if self._prefixes:
                cache.save(sampler.tokens_of(cache.rows))
        return log_probs

    @contextmanager
    def _forgetting_on_error(self) -> Iterator[None]:
        """Empty the prefix cache after an error, which may have left it without some layers."""
        try:
            yield
        except BaseException:
            self._prefixes = self._prefixes and PrefixCache()
            raise

    def prefill(
        self,
        prompts: Sequence[Rendered],
        count: int,
        limit: int,
        to_score: Completions = (),
        fused: FusedDecoder | None = None,
    ) -> tuple[KVCache, Tensor, TokenLogprobs | None]:
        """Run the prompts. Return their cache, their first logits, and `to_score`'s log-probs."""
        packing, inputs = self._pack(prompts, to_score or [[] for _ in prompts], self._prefixes)
        cache = KVCache(packing, count, limit)
        if fused:
            hidden = fused(inputs["inputs_embeds"][0], packing.positions, cache)
        else:
            hidden = self._run(inputs, packing.positions, cache)
        logits = self.head.logits(hidden[packing.prompt_ends]).repeat_interleave(count, dim=0)
        states = hidden[packing.logit_indices]
        return (
            cache,
            logits,
            self.head.from_hidden(states, packing.targets, 1.0) if to_score else None,
        )

    def decode(self, cache: KVCache, tokens: Tensor, fused: FusedDecoder | None = None) -> Tensor:
        """Run each row's newest token, [rows], and return the next logits, [rows, vocabulary]."""
        embedded, positions = self.model.get_input_embeddings()(tokens), cache.begin_step()
        if fused:
            return self.head.logits(fused(embedded, positions, cache))
        return self.head.logits(self._run({"inputs_embeds": embedded[None]}, positions, cache))

    def _pack(
        self,
        prompts: Sequence[Rendered],
        completions: Completions,
        prefixes: PrefixCache | None = None,
    ) -> tuple[Packing, dict[str, Any]]:
        """Pack prompts and completions into one row. Return it with the text model's arguments."""
        expanded = ExpandedPrompts([prompt.tokens for prompt in prompts])
        expanded = self.encoder.expand_placeholders(prompts) if self.encoder else expanded
        packing = Packing(expanded, completions, self.head.tuning, self.model.device, prefixes)
        if self.encoder:
            return packing, self.encoder.text_inputs(expanded, packing.tokens)
        return packing, {"inputs_embeds": self.model.get_input_embeddings()(packing.tokens)}

    def _run(self, inputs: dict[str, Any], positions: Tensor, layout: Layout) -> Tensor:
        """Run the decoder layers, attending by `layout`. Return their output, [tokens, hidden]."""
        unused_mask = positions.new_ones((1, 1, 1, 1), dtype=torch.bool)  # stops one being built
        output = self.text_model(
            **inputs,
            position_ids=positions,
            attention_mask=unused_mask,
            use_cache=False,
            layout=layout,
            windows=self.windows,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden
