"""Faster linear layers for float32 on a CPU. The results differ by rounding alone.

oneDNN ships with torch, which uses it for convolutions but not for float32 matrix products. It is
faster than MKL, which torch does use, for the few rows of a decoding step. For many rows it is
faster on AMD's CPUs, and slower on Intel's.

The product calls the private op `torch.ops.mkldnn._linear_pointwise` on purpose, since the speed
comes from it. Where torch lacks that op, or the CPU lacks AVX2, an ordinary product is used.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MIN_WEIGHT_ELEMENTS = 2**16  # below this, the call costs more than it saves
_FEW_ROWS = 96  # up to this many input rows, the weight goes on the left of the product
_ONEDNN_LINEAR = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and getattr(
    torch.ops.mkldnn, "_linear_pointwise", None
)
_CAPABILITIES: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
_IS_INTEL = "Intel" in str(_CAPABILITIES.get("cpu_name"))


def use_onednn(model: nn.Module) -> None:
    """Turn the model's large float32 CPU `nn.Linear` layers into `OneDnnLinear` ones, in place.

    Only each layer's class changes, so its parameters, their names and its hooks stay.
    """
    for module in model.modules():
        if type(module) is nn.Linear and _is_eligible(module.weight):
            module.__class__ = OneDnnLinear


def _is_eligible(weight: Tensor) -> bool:
    """Return whether `weight` is float32, on the CPU, and large enough for oneDNN to be faster."""
    is_large = weight.numel() >= _MIN_WEIGHT_ELEMENTS
    return is_large and weight.is_cpu and weight.dtype == torch.float32


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` that multiplies with oneDNN where that is faster."""

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(self.weight, self.bias, inputs)


def suits(weight: Tensor) -> bool:
    """Return whether oneDNN is there, and faster for this weight."""
    return bool(_ONEDNN_LINEAR) and _is_eligible(weight)


def linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """Compute `F.linear(inputs, weight, bias)`, with oneDNN where that is faster.

    `weight` is [out, in], `bias` [out], `inputs` [..., in] and the result [..., out].
    """
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return F.linear(inputs, weight, bias)
    if not (_is_eligible(weight) and inputs.numel()):
        return F.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    if _IS_INTEL and len(rows) > _FEW_ROWS:
        return F.linear(inputs, weight, bias)
    multiply = _LinearFunction.apply if torch.is_grad_enabled() else _apply_weight
    outputs: Tensor = multiply(rows, weight).view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


class _LinearFunction(torch.autograd.Function):
    """The product `rows @ weight.T` through oneDNN, with the backward pass that the op lacks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return _apply_weight(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        grad_rows = _matmul_transposed(grad_output, weight.T) if ctx.needs_input_grad[0] else None
        return grad_rows, None if rows is None else grad_output.T @ rows


def _apply_weight(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows @ weight.T`, [rows, out], with the operands in the faster order.

    oneDNN repacks the right-hand operand at every call, so that should be the smaller one.
    """
    if len(rows) > _FEW_ROWS:
        return _matmul_transposed(rows, weight)
    return _matmul_transposed(weight, rows).T.clone(memory_format=torch.contiguous_format)


def _matmul_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`, through oneDNN if it is there and both have more than two rows."""
    if _ONEDNN_LINEAR and min(len(left), len(right)) > 2:
        product: Tensor = _ONEDNN_LINEAR(left.detach(), right.detach(), None, "none", [], "")
        return product
    return left @ right.T
