"""Estimates of the bytes that sampling or a training pass adds to a model's weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lever_grpo.models.vision.families import part_of
from lever_grpo.policies.language.backend import Backend
from lever_grpo.policies.language.footprint import Footprint

# Multiples of the size of a chunk's logits, and of a row's logits or attention scores, in float32.
_HEAD_TEMPORARIES, _SAMPLING_TEMPORARIES = 4, 8
# Multiples of what one layer saves: at the peak of the backward pass, with and without computing
# the layer again, and in a pass without gradient.
_RECOMPUTED_LAYER, _KEPT_LAYER, _PREFILL_LAYER = 2.0, 1.0, 1.0
_LAYERS_IN_ATTENTION = 4  # of the cache: what attention without the kernel gathers or indexes
_CONNECTOR_STATES = 3
_PADDING = 1.1  # of the plain path's rows


def layer_values(config: Any) -> int:
    """Return about how many values a transformer layer computes and keeps for one token."""
    width = getattr(config, "embed_dim", None) or config.hidden_size
    return int(12 * width + 3 * (getattr(config, "intermediate_size", None) or 4 * width))


@dataclass(frozen=True)
class Tower:
    """The bytes that a vision tower takes for each token that it gives the language model.

    They follow from its config, since a tower can't run on tensors without data.
    """

    layer: int = 0  # what one layer computes
    states: int = 0  # what passes from one layer to the next
    trained_layers: int = 0

    @classmethod
    def of(cls, backend: Backend) -> "Tower":
        """Describe a backend's tower. A model that reads only text gets one that takes nothing."""
        config = backend.model.config
        tower = getattr(config, "vision_config", None)
        if tower is None or backend.renderer.processor is None:
            return cls()
        merged = getattr(tower, "spatial_merge_size", None) or getattr(config, "scale_factor", 2)
        value_bytes = merged**2 * backend.precision.weights.itemsize
        names = (name for name, weight in backend.model.named_parameters() if weight.requires_grad)
        is_trained = "vision" in map(part_of, names)
        layers = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", 1)
        width = getattr(tower, "embed_dim", None) or tower.hidden_size
        return cls(layer_values(tower) * value_bytes, width * value_bytes, is_trained * layers)

    def in_training(self, recompute: bool) -> float:
        """Return what a token adds to a training pass. A trained connector keeps its input."""
        if recompute and self.trained_layers:
            return self.trained_layers * self.states + _RECOMPUTED_LAYER * self.layer
        return self.trained_layers * self.layer + _CONNECTOR_STATES * self.states


@dataclass(frozen=True)
class ActivationCosts:
    """The bytes that tokens take on this backend. `recompute` means activation checkpointing."""

    model: Footprint
    backend: Backend
    max_new_tokens: int
    tower: Tower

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
            total += prompt * self.prompt_token(recompute)
            total += sum(self.rollout(prompt, length, recompute) for length in lengths)
        return total

    def prompt_token(self, recompute: bool) -> float:
        """Return what a prompt's token adds once to a training pass. Any may be a medium's."""
        return self.backend.shares_prompts * (
            self.token(recompute) + self.tower.in_training(recompute)
        )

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
            in_tower = prompt * self.tower.in_training(recompute)
            return _PADDING * (prompt + length) * (per_token + logits) + in_tower
        # Without FlashAttention, each completion gathers a copy of its prompt's keys and values.
        has_flash = getattr(self.backend, "flash", None)
        gathering = sum(not has_flash or (x or math.inf) < prompt + length for x in model.windows)
        heads = (
            model.query_heads + model.key_heads
            if self.backend.head.tuning.is_gpu
            else model.key_heads
        )
        layers = gathering and 2 + (1 if recompute else gathering)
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
