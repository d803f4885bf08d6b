"""Causal attention whose memory is linear in the number of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from lever_grpo.models.tuning import DeviceTuning


def attention_windows(config: Any) -> list[int | None] | None:
    """Return how many tokens each layer of a model sees, with None for all earlier ones.

    Return None if some layer is of another kind, such as a recurrent one.
    """
    config = config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    usual = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or usual
    windows = {"full_attention": None, "sliding_attention": window}
    return [windows[kind] for kind in kinds] if set(kinds) <= set(windows) else None


def head_counts(config: Any) -> tuple[int, int, int]:
    """Return a model's query heads, and the most key heads and widest head of any of its layers."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    key_heads = max(getattr(x, "num_key_value_heads", None) or heads for x in layers)
    width = max(getattr(x, "head_dim", None) or x.hidden_size // heads for x in layers)
    return heads, key_heads, width


def length_buckets(lengths: Sequence[int], share: float = 0.85, slack: int = 16) -> list[list[int]]:
    """Sort the indices of these lengths into buckets that need little padding, longest first.

    Each length is at least `share` of its bucket's longest, or within `slack` of it.
    """
    buckets: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        longest = lengths[buckets[-1][0]] if buckets else None
        if longest is None or lengths[index] < min(share * longest, longest - slack):
            buckets.append([])
        buckets[-1].append(index)
    return buckets


class CausalAttention:
    """Attention in which the queries belong to the last of the keys, for all layers of one pass.

    It takes a kernel that needs no mask where there is one. Otherwise the queries go a chunk at a
    time, each over just the keys that it can see, and every chunk's mask is a view of one strip.
    """

    def __init__(self, longest: int, tuning: DeviceTuning) -> None:
        self.longest = longest  # number of keys
        self.tuning = tuning
        self._strips: dict[int, Tensor] = {}  # by window

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Attend within each sequence. All tensors are [sequences, heads, tokens, dim]."""
        queries, keys, is_gpu = query.shape[2], key.shape[2], self.tuning.is_gpu
        if is_gpu and (repeats := query.shape[1] // key.shape[1]) > 1:
            # Only some CUDA kernels take grouped keys, and the fallback keeps every score.
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        options: dict[str, Any] = {"scale": scale, "enable_gqa": not is_gpu}
        window = min(window or self.longest, self.longest)
        if keys <= window and queries == keys:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, **options)
        if keys <= window and query.is_cuda:
            bias = causal_lower_right(queries, keys)
            return F.scaled_dot_product_attention(query, key, value, bias, **options)
        outputs, end = [], keys - queries
        for chunk in query.split(self.tuning.queries_at_once, dim=2):
            start, end = max(end - window + 1, 0), end + chunk.shape[2]
            mask = self._strip(window, query)[-chunk.shape[2] :, start - end :]
            mask = mask.clone() if is_gpu else mask  # CUDA's kernels need it aligned in memory
            visible = key[:, :, start:end], value[:, :, start:end]
            outputs.append(F.scaled_dot_product_attention(chunk, *visible, mask, **options))
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def _strip(self, window: int, like: Tensor) -> Tensor:
        """Return the additive mask of a full chunk of queries over all keys that it may see."""
        if window not in self._strips:
            rows = min(self.tuning.queries_at_once, self.longest)
            columns = min(window + rows, self.longest)
            hidden = like.new_full((rows, columns), -torch.inf)
            own_key = columns - rows  # of the first query
            self._strips[window] = hidden.triu(own_key + 1) + hidden.tril(own_key - window)
        return self._strips[window]
