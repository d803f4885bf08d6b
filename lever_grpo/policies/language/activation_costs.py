"""Estimates of the bytes that sampling or a training pass adds to a model's weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from lever_grpo.policies.language.backend import Backend
from lever_grpo.policies.language.footprint import Footprint

# Multiples of the size of a chunk's logits, and of a row's logits or attention scores, in float32.
_HEAD_TEMPORARIES, _SAMPLING_TEMPORARIES = 5, 8
# Multiples of what one layer saves: at the peak of the backward pass, with and without computing
# the layer again, and in a pass without gradient.
_RECOMPUTED_LAYER, _KEPT_LAYER, _PREFILL_LAYER = 2.0, 1.0, 1.0
_LAYERS_IN_ATTENTION = 4  # of the cache: what attention without the kernel gathers or indexes
_PADDING = 1.1  # of the plain path's rows


@dataclass(frozen=True)
class ActivationCosts:
    """The bytes that tokens take on this backend. `recompute` means activation checkpointing."""

    model: Footprint
    backend: Backend
    max_new_tokens: int

    @property
    def head(self) -> int:
        """What the head holds at once in a training pass, whatever the number of tokens."""
        return _HEAD_TEMPORARIES * 4 * self.backend.head.tuning.logits_at_once + 2 * self.model.head

    def training_pass(self, groups: Sequence[tuple[int, list[int]]], recompute: bool) -> float:
        """Return the activations of a training pass, from each prompt's and completion's length."""
        total = self.model.saved_per_pass * (
            _RECOMPUTED_LAYER / self.model.layers if recompute else 1
        )
        for prompt, lengths in groups:
            total += self.backend.shares_prompts * prompt * self.token(recompute)
            total += sum(self.rollout(prompt, length, recompute) for length in lengths)
        return total

    def token(self, recompute: bool) -> float:
        """Return what one token adds to a training pass."""
        model = self.model
        layer, hidden = model.saved_per_token / model.layers, 4 * model.hidden_size
        if not recompute:
            return model.saved_per_token + _KEPT_LAYER * layer + 3 * hidden
        layer_inputs = model.layers * model.hidden_size * self.backend.head.model.dtype.itemsize
        return layer_inputs + _RECOMPUTED_LAYER * layer + 3 * hidden

    def rollout(self, prompt: int, length: int, recompute: bool) -> float:
        """Return what one rollout adds to a training pass that holds its prompt already."""
        model, per_token = self.model, self.token(recompute)
        if not self.backend.shares_prompts:
            logits = 0 if self.backend.chunks_head else 3 * 4 * model.vocabulary
            return _PADDING * (prompt + length) * (per_token + logits)
        # Attention gathers a copy of the prompt's keys and values for each completion.
        heads = (
            model.query_heads + model.key_heads
            if self.backend.head.tuning.is_gpu
            else model.key_heads
        )
        layers = 2 + (1 if recompute else model.layers)
        return length * per_token + prompt * 2 * heads * model.head_bytes * layers

    @property
    def decoding_row(self) -> float:
        """What a row holds during a decoding step, beside its pages."""
        return _SAMPLING_TEMPORARIES * 4 * (self.model.vocabulary + self.max_new_tokens)

    @property
    def prefill_token(self) -> float:
        """What a token holds in a pass over prompts, beside its place in a page."""
        return _PREFILL_LAYER * self.model.saved_per_token / self.model.layers

    @property
    def paged_token(self) -> float:
        """A token's keys and values, with its share of the layers that are held twice at times."""
        held_twice = 1 if self.backend.head.tuning.is_gpu else _LAYERS_IN_ATTENTION
        return self.model.cache(1) * (1 + held_twice / self.model.layers)

    def wave_row(self, prompt: int) -> float:
        """Return the most that a row holds in the model's own `generate`, after such a prompt."""
        model, limit = self.model, self.max_new_tokens
        cache = model.cache(prompt) + model.cache(limit, windowed=True)
        of_one_layer = model.query_heads * (2 * model.head_bytes + 4 * _SAMPLING_TEMPORARIES)
        in_attention = of_one_layer * (prompt + limit)
        return cache + in_attention + prompt * self.prefill_token + self.decoding_row

    def sampled_group(self, prompt: int, rows: int) -> float:
        """Return the most that sampling this many rollouts of a prompt holds at once."""
        if not self.backend.shares_prompts:
            return rows * self.wave_row(prompt)
        pages = (prompt + rows * self.max_new_tokens) * self.paged_token
        prefilled = min(prompt, self.backend.head.tuning.min_pass_tokens)
        return pages + prefilled * self.prefill_token + rows * self.decoding_row
