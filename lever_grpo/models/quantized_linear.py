"""A 4-bit linear layer that computes the same on a CPU with and without gradient.

Importing this module needs bitsandbytes.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lever_grpo.models import onednn_linear
from lever_grpo.models.quantization import import_bitsandbytes

bitsandbytes: Any = import_bitsandbytes()


def use_quantized_linear(model: nn.Module) -> None:
    """Turn the model's bitsandbytes `Linear4bit` layers into `QuantizedLinear` ones, in place."""
    for module in model.modules():
        if type(module) is bitsandbytes.nn.Linear4bit:
            module.__class__ = QuantizedLinear


class QuantizedLinear(bitsandbytes.nn.Linear4bit):
    """bitsandbytes' 4-bit layer, with a CPU product that keeps the weight and the precision.

    In eval mode on a CPU with AVX512-BF16, the base class repacks its weight in place for a
    bfloat16 kernel that is meant for inference alone. A policy trains in eval mode.
    """

    def dense_weight(self) -> Tensor:
        """Return a new dequantised copy of the weight, [out, in], in the compute dtype."""
        dense = bitsandbytes.functional.dequantize_4bit(self.weight.data, self.weight.quant_state)
        return dense.to(self.compute_dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.is_cpu:
            return super().forward(inputs)
        outputs = _DequantizedProduct.apply(inputs.to(self.compute_dtype), self)
        return (outputs if self.bias is None else outputs + self.bias).to(inputs.dtype)


class _DequantizedProduct(torch.autograd.Function):
    """The product `inputs @ weight.T`. Each pass dequantises anew, so no dense weight is kept."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        # Detached, since autograd forbids writing in place to a view that a function returns.
        return onednn_linear.linear(layer.dense_weight(), None, inputs).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        weight = ctx.layer.dense_weight().to(grad_output.dtype)
        return onednn_linear.linear(weight.T, None, grad_output), None
