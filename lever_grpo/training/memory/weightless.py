"""A model built from its config alone, whose tensors have shapes and no data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode  # where torch's own docs take it from

from lever_grpo.config.language import LanguageConfig
from lever_grpo.models.layers import projections
from lever_grpo.models.loading import make_trainable
from lever_grpo.models.quantization import NF4_BYTES_PER_WEIGHT


@contextmanager
def weightless_model(
    config: LanguageConfig, hf_config: Any, is_vlm: bool, dtype: torch.dtype
) -> Iterator[Any]:
    """Yield the model that a run would train. Within the block, every new tensor is fake too.

    A fake tensor lives on the meta device but poses as a CPU's. So autocast works on it, and
    attention takes a fused kernel that keeps no scores, as it does on a GPU.
    """
    name = "AutoModelForImageTextToText" if is_vlm else "AutoModelForCausalLM"
    with torch.device("meta"):
        model = getattr(transformers, name).from_config(
            hf_config,
            dtype=dtype if config.lora.r else torch.float32,
            trust_remote_code=config.model.trust_remote_code,
        )
        quantized = set(projections(model).values() if config.model.quantization else ())
        model = make_trainable(model, config, None, is_vlm)
    with FakeTensorMode():
        fakes: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
        for module in model.modules():
            for name, weight in [*module.named_parameters(recurse=False)]:
                fake = nn.Parameter(_empty_like(weight), weight.requires_grad)
                setattr(module, name, fakes.setdefault(weight, fake))
            for name, buffer in [*module.named_buffers(recurse=False)]:
                setattr(module, name, _empty_like(buffer))
        for name, layer in [*model.named_modules()]:
            if layer in quantized:
                model.set_submodule(name, _FourBitLinear(layer.weight))
        yield model


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype)


class _FourBitLinear(nn.Module):
    """Takes the memory of bitsandbytes' layer: 4 bits a weight, and a dense copy per product."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        packed = torch.empty(int(weight.numel() * NF4_BYTES_PER_WEIGHT), dtype=torch.uint8)
        self.weight, self.shape = nn.Parameter(packed, requires_grad=False), weight.shape

    def dense_weight(self) -> Tensor:
        """Return a dequantised copy, as `QuantizedLinear` does."""
        return torch.empty(self.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _DequantisedProduct.apply(inputs, self.shape)
        return outputs


class _DequantisedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, shape: torch.Size) -> Tensor:
        ctx.shape = shape
        return F.linear(inputs, inputs.new_empty(shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ grad.new_empty(ctx.shape), None
