"""Attention for a training pass, with no padding, no mask and one copy of each prompt's keys.

A completion attends to its own tokens and to its prompt's in two calls of FlashAttention. The two
outputs are then mixed by their shares of the softmax's denominator.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lever_grpo.models.flash_kernels import FlashKernel
from lever_grpo.models.tuning import DeviceTuning
from lever_grpo.policies.language.packing import Packing
from lever_grpo.policies.language.span_attention import SpanAttention


class SharedAttention:
    """The attention of a packed row. `flash` is the device's kernel.

    Without one, and in a layer whose window is shorter than a sequence, `SpanAttention` serves.
    """

    def __init__(
        self,
        packing: Packing,
        windows: Sequence[int | None],
        tuning: DeviceTuning,
        flash: type[FlashKernel] | None,
    ) -> None:
        self.packing = packing
        self.windows = windows
        self.tuning = tuning
        self.has_flash = flash is not None
        device = packing.device
        prompt_lengths = list(map(len, packing.prompts))
        groups = [[len(span.tokens) for span in group] for group in packing.completions]
        self._longest = max(p + max(group) for p, group in zip(prompt_lengths, groups, strict=True))
        # Prompts that begin alike share tokens of the row, and the kernel wants each one whole.
        whole_prompts = [*chain(*packing.prompts)]
        place_of = {index: place for place, index in enumerate(whole_prompts)}
        self._whole_prompts = torch.tensor(whole_prompts, device=device)
        self._places = torch.tensor([place_of[i] for i in range(len(place_of))], device=device)
        kernel = partial(flash or FlashKernel, device=device)
        self._within_prompts = kernel(prompt_lengths, prompt_lengths, is_causal=True)
        self._to_prompts = kernel(list(map(sum, groups)), prompt_lengths, is_causal=False)
        lengths = [length for length in chain(*groups) if length] or [0]
        self._within_completions = kernel(lengths, lengths, is_causal=True)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Compute one layer's attention. The inputs and the result are [row, heads, dim]."""
        if not self.has_flash or (self.windows[layer] or self._longest) < self._longest:
            return self._by_spans.attend(layer, query, key, value, scale)
        sizes = [len(self._places), len(query) - len(self._places)]
        halves = (states.to(value.dtype).split(sizes) for states in (query, key, value))
        in_tree, of_completions = zip(*halves, strict=True)
        of_prompts = [states.index_select(0, self._whole_prompts) for states in in_tree]
        attended: Tensor = _JointAttention.apply([self._within_prompts], scale, *of_prompts)
        outputs = [attended.index_select(0, self._places)]
        if sizes[1]:
            kernels = [self._within_completions, self._to_prompts]
            outputs.append(_JointAttention.apply(kernels, scale, *of_completions, *of_prompts[1:]))
        return torch.cat(outputs)

    @cached_property
    def _by_spans(self) -> SpanAttention:
        packing = self.packing
        row = range(len(packing.tokens))
        return SpanAttention(packing.spans(), row, self.windows, self.tuning, packing.device)


class _JointAttention(torch.autograd.Function):
    """One softmax over several sets of keys, each of which has its kernel, key and value."""

    @staticmethod
    def forward(
        ctx: Any, kernels: list[FlashKernel], scale: float, query: Tensor, *sets: Tensor
    ) -> Tensor:
        parts = zip(kernels, sets[::2], sets[1::2], strict=True)
        results = [kernel.forward(query, key, value, scale) for kernel, key, value in parts]
        output, log_sum_exp = results[0]
        for other, other_sum in results[1:]:
            share = (other_sum - log_sum_exp).sigmoid().T[..., None]  # [tokens, heads, 1]
            output.lerp_(other, share.to(output.dtype))
            log_sum_exp = log_sum_exp.logaddexp(other_sum)
        ctx.kernels = kernels
        ctx.scale = scale
        ctx.save_for_backward(query, output, log_sum_exp, *sets)
        return output

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        # Given the joint output and denominator, each kernel returns its keys' exact share.
        query, output, log_sum_exp, *sets = ctx.saved_tensors
        of_output = of_output.contiguous()
        shares = [
            kernel.backward([of_output, query, key, value, output], log_sum_exp, ctx.scale)
            for kernel, key, value in zip(ctx.kernels, sets[::2], sets[1::2], strict=True)
        ]
        of_query = shares[0][0]
        for share in shares[1:]:
            of_query += share[0]
        return None, None, of_query, *chain(*(share[1:] for share in shares))
