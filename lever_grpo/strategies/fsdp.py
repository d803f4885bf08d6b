"""FSDP2: weights, gradients, the reference and Adam's moments are divided among the ranks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lever_grpo.config.schema import Config
from lever_grpo.policies.protocol import Policy, Weights
from lever_grpo.runtime import ranks
from lever_grpo.strategies.base import WeightSwaps
from lever_grpo.strategies.sharded import MOMENTS, ShardedStrategy
from lever_grpo.strategies.shards import local, on_host, own_rows, whole_on


class Fsdp(ShardedStrategy):
    """Trains a policy whose blocks are each sharded by `fully_shard`."""

    def __init__(self, policy: Policy[Any], config: Config, device: torch.device) -> None:
        """Shard the policy on the meta device, and only then load each rank's own rows."""
        super().__init__(policy, config, device)
        values, buffers = [weight.detach() for weight in policy.parameters()], [*policy.buffers()]
        self._replace_weights(
            lambda w: torch.empty_like(w, dtype=policy.master_dtype, device="meta")
        )
        # A fully trained model is float32, and is gathered in the precision that it computes in.
        is_full = {weight.dtype for weight in policy.parameters()} == {torch.float32}
        precision = MixedPrecisionPolicy(
            policy.precision.weights if is_full else None, torch.float32, cast_forward_inputs=False
        )
        mesh = init_device_mesh(device.type, (ranks.world_size(),))
        self.units: list[Any] = [*policy.blocks(), policy]  # the last holds what is in no block
        for unit in self.units:
            fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        policy.to_empty(device=device)
        for weight, value in zip(policy.parameters(), values, strict=True):
            self._write(weight, value)
        for buffer, value in zip(policy.buffers(), buffers, strict=True):
            buffer.copy_(value)
        self._shards = policy.trainable_state_dict()

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        self._gather()
        try:
            with self._without_hooks(self.units):
                yield
        finally:
            self._free()

    def gradient_norms(self, value: Tensor, weights: Sequence[Tensor]) -> list[float | None]:
        if self.is_gathered:
            return super().gradient_norms(value, weights)
        value.backward()  # FSDP reduces the gradient in hooks that only this runs
        own = [None if w.grad is None else float(local(w.grad).norm()) for w in weights]
        self.policy.zero_grad()
        by_weight = zip(*ranks.all_gather(own), strict=True)
        return [None if None in parts else math.hypot(*parts) for parts in by_weight]

    def read(self, weight: Tensor) -> Tensor:
        return (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach()

    def copies_on_host(self, weights: Weights) -> Weights:
        return self.kept(weights)

    def _write(self, weight: Tensor, value: Tensor) -> None:
        is_sharded = isinstance(weight, DTensor)  # a buffer is not
        local(weight).copy_(own_rows(value) if is_sharded else whole_on(self.device, value))

    @contextmanager
    def _swapped(self, swaps: WeightSwaps) -> Iterator[None]:
        self._exchange([other for _, other in swaps])
        try:
            yield
        finally:
            self._exchange([other for _, other in swaps])

    def optimizer_state(self) -> dict[str, Any]:
        state = super().optimizer_state()
        on_hosts = {
            index: entry | {name: on_host(entry[name], copy=False) for name in MOMENTS}
            for index, entry in sorted(state["state"].items())
        }
        return state | {"state": on_hosts}

    def restore_optimizer(self, saved: Mapping[str, Any]) -> None:
        weights, state = self.policy.trainable_parameters(), {}
        for index, entry in saved["state"].items():
            moments = {name: torch.empty_like(weights[index]) for name in MOMENTS}
            for name, moment in moments.items():
                self._write(moment, entry[name])
            state[index] = {"step": entry["step"].clone(), **moments}
        self._load_optimizer(state)

    def release(self) -> None:
        self._replace_weights(self._for_export(self.read))

    def _lightning_strategy(self) -> dict[str, Any]:
        return {"strategy": ModelParallelStrategy(ranks.world_size(), tensor_parallel_size=1)}

    def _exchange(self, replacements: list[Tensor]) -> None:
        """Swap the trainable weights' values with these in place, since FSDP keeps the storage."""
        self._free()
        for weight, other in zip(self._shards.values(), replacements, strict=True):
            shard, other_shard = local(weight), local(other)
            original = shard.clone()
            shard.copy_(other_shard)
            other_shard.copy_(original)
        if self.is_gathered:
            self._gather()

    def _gather(self) -> None:
        for unit in self.units:
            unit.unshard()

    def _free(self) -> None:
        for unit in self.units:
            unit.reshard()
