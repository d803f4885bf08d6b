"""Quicker linear layers for decoding on a CPU, where each weight meets only a few rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


@contextmanager
def quick_linears(model: Any, head: Any) -> Iterator[None]:
    """LoRA is folded into copies, so the base weights are never written to.

    Only in float32: in bfloat16 the sum would round a small update away.
    """
    changed = []
    if model.device.type == "cpu" and model.dtype == torch.float32:
        for module in (*model.modules(), *head.modules()):
            if "forward" not in vars(module) and (weight := _whole_weight(module)) is not None:
                module.forward = partial(_linear, weight, module.bias)
                changed.append(module)
    try:
        yield
    finally:
        for module in changed:
            del module.forward


def _whole_weight(module: nn.Module) -> Tensor | None:
    if type(module) is nn.Linear:
        return module.weight
    if type(module) is lora.Linear and type(module.base_layer) is nn.Linear:
        [adapter] = module.active_adapters
        if not module.lora_variant and not module.lora_bias[adapter]:
            return module.base_layer.weight + module.get_delta_weight(adapter)
    return None


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    # For a few rows, BLAS is up to twice as fast with the weight on the left.
    out = (weight @ x.flatten(0, -2).T).T.contiguous().unflatten(0, x.shape[:-1])
    return out if bias is None else out + bias
