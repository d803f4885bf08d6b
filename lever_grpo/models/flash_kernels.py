"""FlashAttention over sequences that lie end to end, with the log-sum-exp of each query's scores.

These are torch's own kernels. Their private ops are called on purpose, since the public function
neither returns the log-sum-exp nor takes one for its backward pass. Queries and outputs are
[tokens, heads, dim], keys and values [keys, key heads, dim], and a log-sum-exp is [heads, tokens].
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor


class FlashKernel:
    """Attention in which the i-th run of queries sees the i-th run of keys, on a CUDA device."""

    def __init__(
        self,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        is_causal: bool,
        device: torch.device,
    ) -> None:
        self.bounds = [[0, *accumulate(lengths)] for lengths in (query_lengths, key_lengths)]
        self.is_causal = is_causal
        # Told that the longest run has one query, the kernel would assume that none is empty.
        longest = max(*query_lengths, 2), max(key_lengths)
        on_device = (torch.tensor(x, dtype=torch.int32, device=device) for x in self.bounds)
        self._runs = (*on_device, *longest)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> list[Tensor]:
        """Return the output and the log-sum-exp."""
        results = torch.ops.aten._flash_attention_forward(
            query, key, value, *self._runs, 0.0, self.is_causal, False, scale=scale
        )
        return list(results[:2])

    def backward(self, states: Sequence[Tensor], log_sum_exp: Tensor, scale: float) -> list[Tensor]:
        """Return the gradients of the query, the key and the value.

        `states` are the output's gradient, the query, the key, the value and the output.
        """
        seed = log_sum_exp.new_empty(2, dtype=torch.uint64)  # of dropout, which is off
        gradients = torch.ops.aten._flash_attention_backward(
            *states, log_sum_exp, *self._runs, 0.0, self.is_causal, seed, seed, scale=scale
        )
        return list(gradients)


class CpuFlashKernel(FlashKernel):
    """FlashAttention on a CPU, whose kernel takes one run of queries at a time.

    It computes in float32, since the backward pass in bfloat16 is several times slower.
    """

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> list[Tensor]:
        output = query.new_empty(query.shape)
        log_sum_exp = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        for queries, keys in self._slices():
            states = map(_as_batch, (query[queries], key[keys], value[keys]))
            attended, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *states, 0.0, self.is_causal, scale=scale
            )
            output[queries] = attended[0].transpose(0, 1)
            log_sum_exp[:, queries] = sums[0]
        return [output, log_sum_exp]

    def backward(self, states: Sequence[Tensor], log_sum_exp: Tensor, scale: float) -> list[Tensor]:
        gradients = [torch.zeros_like(tensor) for tensor in states[1:4]]
        for queries, keys in self._slices():
            spans = queries, queries, keys, keys, queries
            own = (_as_batch(tensor[span]) for tensor, span in zip(states, spans, strict=True))
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *own, log_sum_exp[None, :, queries], 0.0, self.is_causal, scale=scale
            )
            for gradient, span, part in zip(gradients, spans[1:4], parts, strict=True):
                gradient[span] = part[0].transpose(0, 1)
        return gradients

    def _slices(self) -> Iterator[tuple[slice, slice]]:
        """Yield the queries and the keys of each run that has queries."""
        for queries, keys in zip(*map(pairwise, self.bounds), strict=True):
            if queries[0] < queries[1]:
                yield slice(*queries), slice(*keys)


def _as_batch(states: Tensor) -> Tensor:
    """Turn [tokens, heads, dim] into [1, heads, tokens, dim], in float32."""
    return states.float().transpose(0, 1)[None]
