"""The forms in which a model's linear layers decode fastest. No weight's value is ever changed."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from lever_grpo.models import onednn_linear, packed_linear
from lever_grpo.models.float32_linear import Float32Linear
from lever_grpo.models.quantization import is_quantized

Forwards = Mapping[nn.Module, Callable[..., Any]]

_STEPS_TO_REPAY_PACKING = 16
_ALIGNMENT = 8  # values; tensor cores want rows of a multiple of it


class DecodingWeights:
    """The linear layers under some modules, which decode as they are unless a subclass differs."""

    def __init__(self, *roots: nn.Module) -> None:
        self.roots = roots

    def in_use(self, steps: int) -> AbstractContextManager[Forwards]:
        """Have the layers take their faster forms, for up to this many decoding steps.

        The block gets those forms by layer.
        """
        return replaced_forwards({})

    def _layers(self) -> list[Any]:
        """List the linear layers, with a LoRA layer standing for its parts."""
        layers = list[Any]()
        waiting = list[Any](self.roots)
        while waiting:
            module = waiting.pop()
            base = module.base_layer if _is_plain_lora(module) else module
            if type(base) in (nn.Linear, onednn_linear.OneDnnLinear) or is_quantized(base):
                layers += [] if "forward" in vars(module) else [module]
            elif not isinstance(module, lora.LoraLayer):
                waiting += module.children()
        return layers


class MergedWeights(DecodingWeights):
    """A second copy of the weights for a CPU, with LoRA merged in, and the large ones packed.

    It is for float32 alone, since in bfloat16 the merge would round a small update away.
    """

    def __init__(self, *roots: nn.Module) -> None:
        super().__init__(*roots)
        self._frozen: dict[nn.Module, packed_linear.Linear] = {}  # packed once, for the whole run

    def size(self) -> int:
        """Return the number of bytes in the copies."""
        return sum(4 * layer.in_features * layer.out_features for layer in self._layers())

    def in_use(self, steps: int) -> AbstractContextManager[Forwards]:
        pack = steps >= _STEPS_TO_REPAY_PACKING
        return replaced_forwards({layer: self._copy(layer, pack) for layer in self._layers()})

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


class LiveWeights(DecodingWeights):
    """The model's own weights in `dtype`, with each adapter kept apart from its layer's weight.

    An adapter's tensors stay where they are from one use to the next, as a CUDA graph needs.
    Weights that train in a higher precision are lowered for each use, and not for each step.
    `joins` says whether a layer's weight may be moved, which one that sharding gathers may not.
    """

    def __init__(self, body: nn.Module, head: nn.Module, dtype: torch.dtype, joins: bool) -> None:
        super().__init__(body, head)
        self.head = head
        self.dtype = dtype
        self.joins = joins
        self._adapters: dict[nn.Module, LiveAdapter] = {}

    @contextmanager
    def in_use(self, steps: int) -> Iterator[Forwards]:
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for layer in self._layers():
            base = layer.base_layer if _is_plain_lora(layer) else layer
            if is_quantized(base):
                continue
            is_lowered = base.weight.dtype == self.dtype
            if base is self.head and self.dtype != torch.float32:
                forwards[layer] = Float32Linear(base, self.dtype)
            elif base is layer and not is_lowered:
                forwards[layer] = LoweredLinear(layer, self.dtype)
            elif base is not layer and is_lowered and self.joins:
                forwards[layer] = self._adapter(layer)
        try:
            with replaced_forwards(forwards):
                yield forwards
        finally:
            # A base weight that moves to another device must not leave its old memory held.
            for adapter in self._adapters.values():
                vars(adapter).pop("weight", None)

    def _adapter(self, layer: Any) -> "LiveAdapter":
        adapter = self._adapters.get(layer)
        if adapter is None or not adapter.holds(layer.base_layer.weight):
            adapter = self._adapters[layer] = LiveAdapter(layer)
        adapter.refresh(layer)
        return adapter


class LoweredLinear:
    """A copy of a linear layer in a lower precision."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self.weight = layer.weight.detach().to(dtype)
        self.bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs.to(self.weight.dtype), self.weight, self.bias)


class LiveAdapter:
    """A LoRA layer in two products, where peft needs three and two casts.

    The base weight moves into a tensor that has room for A's rows after it, so one product gives
    both the layer's output and A's. The layer goes on using that memory, so nothing is held twice.
    """

    def __init__(self, layer: Any) -> None:
        base = layer.base_layer
        rank = layer.r[layer.active_adapters[0]]
        rows = rank + -rank % _ALIGNMENT
        self.width = base.out_features
        joined = F.pad(base.weight.detach(), (0, 0, 0, rows)).contiguous()  # [out + rows, in]
        self.bias = None if base.bias is None else joined.new_zeros(self.width + rows)
        self.scaled_b = joined.new_zeros(rows, self.width)
        self._storage = weakref.ref(joined.untyped_storage())
        base.weight.data = joined[: self.width]

    def holds(self, weight: Tensor) -> bool:
        """Say whether a weight still lies in this one's memory, which a move to a device ends."""
        return weight.untyped_storage() is self._storage()

    def refresh(self, layer: Any) -> None:
        """Take the adapter's present values."""
        name = layer.active_adapters[0]
        rank = layer.r[name]
        base = layer.base_layer.weight.detach()
        shape = self.width + len(self.scaled_b), layer.in_features
        self.weight = base.as_strided(shape, base.stride())
        self.weight[self.width : self.width + rank] = layer.lora_A[name].weight.detach()
        self.scaled_b[:rank] = layer.lora_B[name].weight.detach().T * layer.scaling[name]
        if self.bias is not None:
            self.bias[: self.width] = layer.base_layer.bias.detach()

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2).to(self.weight.dtype)
        both = F.linear(rows, self.weight, self.bias)
        outputs = torch.addmm(both[:, : self.width], both[:, self.width :], self.scaled_b)
        return outputs.view(*inputs.shape[:-1], self.width)


@contextmanager
def replaced_forwards(forwards: Forwards) -> Iterator[Forwards]:
    """Have these modules call other functions than their own `forward` within the block.

    Their class changes, since torch.compile treats each module with its own `forward` apart.
    """
    classes: dict[nn.Module, Any] = {module: type(module) for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["replaced_forward"] = forward
            module.__class__ = _redirecting(classes[module])
        yield forwards
    finally:
        for module, original in classes.items():
            module.__class__ = original
            vars(module).pop("replaced_forward", None)


@cache
def _redirecting(original: type) -> type:
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        return self.replaced_forward(*arguments, **options)

    return type(original.__name__, (original,), {"forward": forward})


def _is_plain_lora(module: Any) -> bool:
    """Say whether this is a LoRA layer whose adapter is simply added to its output."""
    if not isinstance(module, lora.LoraLayer) or module.merged or module.disable_adapters:
        return False
    return not (module.lora_variant or any(module.lora_bias.values()))
