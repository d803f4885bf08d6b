"""A linear layer in half precision whose output is not rounded, as an output layer needs.

In bfloat16, a logit of 20 would be rounded by up to 0.06, and its log-prob with it.
"""

from typing import Any

import torch
from torch import Tensor

_ROWS_AT_ONCE = 2048  # of the weight, raised to float32 within a CPU's cache


class Float32Linear:
    """Multiplies a layer's weight and its inputs in `dtype`, and returns float32."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self.weight: Tensor = layer.weight.to(dtype)
        self.bias: Tensor | None = layer.bias

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the output, [tokens, out], for the input, [tokens, in]."""
        outputs: Tensor = _Float32Product.apply(inputs.to(self.weight.dtype), self.weight)
        return outputs if self.bias is None else outputs + self.bias


class _Float32Product(torch.autograd.Function):
    """The product `inputs @ weight.T` in float32, with its backward pass in half precision."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        with torch.autocast(inputs.device.type, enabled=False):
            if inputs.is_cuda:
                return torch.mm(inputs, weight.T, out_dtype=torch.float32)
            raised = inputs.float()
            return torch.cat([raised @ rows.float().T for rows in weight.split(_ROWS_AT_ONCE)], 1)

    @staticmethod
    def backward(ctx: Any, of_outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        of_outputs = of_outputs.to(weight.dtype)
        return of_outputs @ weight, of_outputs.T @ inputs if ctx.needs_input_grad[1] else None
