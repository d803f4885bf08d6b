"""What FSDP and ZeRO have in common."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lever_grpo.config.schema import Config
from lever_grpo.policies.protocol import Policy, Weights
from lever_grpo.runtime import ranks
from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.strategies.shards import empty_on_host, local, on_host

MOMENTS = ("exp_avg", "exp_avg_sq")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class ShardedStrategy(TrainStrategy):
    """Shards the weights, and gathers them only for a sampler that runs the policy itself.

    That takes one gathering for each round of sampling, so a token costs no communication. Copies
    of the weights, for validation and for checkpoints, are sharded over the ranks' hosts.
    """

    is_gathered = False

    def __init__(self, policy: Policy[Any], config: Config, device: torch.device) -> None:
        super().__init__(policy, config)
        self.device, policy.is_sharded = device, True

    def kept(self, weights: Weights) -> Weights:
        return {name: on_host(weight) for name, weight in weights.items()}

    def allocate(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        return empty_on_host(shape, dtype)

    def distance(self, first: Weights, second: Weights) -> float:
        names = [name for name, weight in first.items() if weight.ndim or ranks.rank() == 0]
        own = super().distance(*({name: local(x[name]) for name in names} for x in (first, second)))
        return math.hypot(*ranks.all_gather(own))

    def copies_on_host(self, weights: Weights) -> Weights:
        return {name: on_host(self.read(weight)) for name, weight in weights.items()}

    def _after_fit(self) -> None:
        """Do nothing, since the shards stay on their devices."""

    def _for_export(self, gather: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Return a function that brings a weight to rank 0's host, if an export holds it."""
        exported = set(self.policy.exported_parameters())

        def value_of(weight: Tensor) -> Tensor:
            if weight not in exported:
                return torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            return gather(weight).to("cpu" if ranks.rank() == 0 else "meta", copy=True)

        return value_of

    @contextmanager
    def _without_hooks(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Suspend these modules' hooks, which would gather and free the weights at every pass.

        torch has no public way to do so, which is why its version is bounded.
        """
        suspended = [(module, kind, getattr(module, kind)) for module in modules for kind in _HOOKS]
        for module, kind, _ in suspended:
            setattr(module, kind, OrderedDict())
        self.is_gathered = True
        try:
            yield
        finally:
            self.is_gathered = False
            for module, kind, hooks in suspended:
                setattr(module, kind, hooks)

    def _replace_weights(self, value_of: Callable[[nn.Parameter], Tensor]) -> None:
        """Replace every sharded parameter with an ordinary one, keeping weight tying."""
        new = {w: nn.Parameter(value_of(w), w.requires_grad) for w in self.policy.parameters()}
        for module in self.policy.modules():
            for name, old in [*module.named_parameters(recurse=False, remove_duplicate=False)]:
                setattr(module, name, new[old])
