"""Copies of a model's weights that make decoding on a CPU faster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from lever_grpo.models import onednn_linear, packed_linear
from lever_grpo.models.quantization import is_quantized

_STEPS_TO_REPAY_PACKING = 16


class DecodingWeights:
    """LoRA merged into its layers, and large weights packed, while a CPU decodes.

    The model's own weights are never written to. It is for float32 alone, since in bfloat16 the
    merge would round a small update away.
    """

    may_copy = False  # true for float32 on a CPU that has room for a second copy of the weights

    def __init__(self, *roots: nn.Module) -> None:
        self.roots = roots
        self._frozen: dict[nn.Module, packed_linear.Linear] = {}  # packed once, for the whole run

    def size(self) -> int:
        """Return the number of bytes in the copies."""
        return sum(4 * layer.in_features * layer.out_features for layer in self._layers())

    @contextmanager
    def in_use(self, steps: int) -> Iterator[dict[nn.Module, packed_linear.Linear]]:
        """Have the layers multiply by the copies, for up to this many decoding steps.

        The block gets the copies by layer.
        """
        layers, pack = self._layers() if self.may_copy else [], steps >= _STEPS_TO_REPAY_PACKING
        copies = {layer: self._copy(layer, pack) for layer in layers}
        try:
            for layer, copy in copies.items():
                vars(layer)["forward"] = copy
            yield copies
        finally:
            for layer in layers:
                vars(layer).pop("forward", None)

    def _copy(self, layer: Any, pack: bool) -> packed_linear.Linear:
        """Return the layer with a dense weight, with any adapter added, and packed if asked."""
        if pack and layer in self._frozen:  # rounding must not depend on what has run before
            return self._frozen[layer]
        base = layer.base_layer if _is_plain_lora(layer) else layer
        weight: Tensor = base.dense_weight() if is_quantized(base) else base.weight
        if base is not layer:
            weight = layer.get_delta_weight(layer.active_adapters[0]).add_(weight)
        if not pack:
            return packed_linear.Linear(weight, layer.bias)
        is_frozen = not any(part.requires_grad for part in layer.parameters())
        copy = packed_linear.pack(weight, layer.bias, is_frozen)
        if is_frozen and onednn_linear.suits(weight):
            self._frozen[layer] = copy
        return copy

    def _layers(self) -> list[Any]:
        """List the linear layers, with a LoRA layer standing for its parts."""
        layers, waiting = list[Any](), list[Any](self.roots)
        while waiting:
            module = waiting.pop()
            base = module.base_layer if _is_plain_lora(module) else module
            if type(base) in (nn.Linear, onednn_linear.OneDnnLinear) or is_quantized(base):
                layers += [] if "forward" in vars(module) else [module]
            elif not isinstance(module, lora.LoraLayer):
                waiting += module.children()
        return layers


def _is_plain_lora(module: Any) -> bool:
    """Say whether this is a LoRA layer whose adapter can simply be added to its weight."""
    is_lora = isinstance(module, lora.LoraLayer)
    return is_lora and not (module.lora_variant or any(module.lora_bias.values()))
