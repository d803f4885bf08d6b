"""DeepSpeed's ZeRO. Stage 2 divides gradients and the optimiser, and stage 3 the weights too.

The policy is held in the precision that it computes in, and an engine holds float32 master copies.
"""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lever_grpo.config.schema import Config
from lever_grpo.policies.protocol import Policy, Result, Stage
from lever_grpo.runtime import allocator, ranks
from lever_grpo.strategies.base import WeightSwaps
from lever_grpo.strategies.sharded import MOMENTS, ShardedStrategy
from lever_grpo.strategies.shards import on_host, whole_on
from lever_grpo.strategies.zero_engine import ZeroStrategy, deepspeed, start_engine


class Zero(ShardedStrategy):
    """Trains a policy through a DeepSpeed engine, which holds it for the whole run."""

    def __init__(self, policy: Policy[Any], config: Config, device: torch.device) -> None:
        super().__init__(policy, config, device)
        if self.settings.stage == 3:  # or the heap keeps the holes that the whole weights leave
            allocator.return_freed_tensors()
        for weight in policy.parameters():
            weight.data = weight.data.to(policy.precision.weights)
        self._has_gradient = False
        self._start_engine()

    def begin_stage(self, stage: Stage) -> None:
        """Start another engine if this stage trains other weights, as a selector's may."""
        trained = set(self.policy.trainable_parameters())
        super().begin_stage(stage)
        if set(self.policy.trainable_parameters()) != trained:
            self._leave_engine(lambda weight: self._gathered(weight).cpu())
            self._start_engine()

    def run(self, work: Callable[[], Result]) -> Result:
        if self.is_gathered:
            return super().run(work)
        self._has_gradient |= torch.is_grad_enabled()
        result: Result = self._engine(work)
        return result

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        self._free()
        with (
            deepspeed.zero.GatheredParameters([*self.policy.parameters()]),
            self._without_hooks(self.policy.blocks()),
        ):
            yield

    def probing(self) -> AbstractContextManager[None]:
        is_whole = self.settings.stage == 2 and not self.is_gathered
        return self.unsharded() if is_whole else nullcontext()

    def gradient_norms(self, value: Tensor, weights: Sequence[Tensor]) -> list[float | None]:
        if self.is_gathered:
            return super().gradient_norms(value, weights)
        norms: list[float | None] = [None] * len(weights)

        def note(index: int, gradient: Tensor) -> None:
            norms[index] = float(gradient.norm())

        with ExitStack() as hooks:  # which see each whole gradient before the engine divides it
            for index, weight in enumerate(weights):
                hooks.enter_context(weight.register_hook(partial(note, index)))
            self._engine.backward(value)
        self._engine.optimizer.zero_grad()
        self._has_gradient = False
        return norms

    def read(self, weight: Tensor) -> Tensor:
        if weight.requires_grad:
            master: Tensor = deepspeed.utils.safe_get_full_fp32_param(weight)
            return master
        return self._gathered(weight)

    def step(self) -> float:
        if not self._has_gradient:  # every group was tied
            return 0.0
        self._has_gradient = False
        engine = self._engine
        engine.step()
        self.weights_version += 1
        return float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.nan

    def optimizer_state(self) -> dict[str, Any]:
        get, step = deepspeed.utils.safe_get_full_optimizer_state, self._step_counters[0].cpu()
        state = {
            i: {"step": step.clone()} | {name: on_host(get(weight, name)) for name in MOMENTS}
            for i, weight in enumerate(self.policy.trainable_parameters())
        }
        return {"state": state}

    def restore_optimizer(self, saved: Mapping[str, Any]) -> None:
        state, weights = saved["state"], self.policy.trainable_parameters()
        for counter in self._step_counters:
            counter.fill_(max((float(entry["step"]) for entry in state.values()), default=0))
        for i, moments in state.items():
            for name in MOMENTS:
                _set(weights[i], whole_on(self.device, moments[name]), "optimizer_state", name)

    def release(self) -> None:
        self._leave_engine(self._for_export(self._gathered))

    def _gathered(self, weight: Tensor) -> Tensor:
        """Return a whole copy of a weight as the policy holds it."""
        if not _is_partitioned(weight):
            return weight.detach().clone()
        shard, shape = _shard(weight).to(self.device), _shape(weight)
        dist.all_gather_into_tensor(
            padded := shard.new_empty(len(shard) * ranks.world_size()), shard
        )
        return padded[: shape.numel()].view(shape)

    def _write(self, weight: Tensor, value: Tensor) -> None:
        whole = whole_on(self.device, value).float()
        if _is_partitioned(weight):
            self._free()
            _shard(weight).copy_(_rank_slice(whole))
        else:
            weight.data.copy_(whole)
        if weight.requires_grad:
            _set(weight, whole, "fp32_param")

    def _frozen_copy(self, weight: Tensor) -> Tensor:
        """Copy a weight as it is divided. Under stage 3 that is an empty tensor with a shard."""
        if not _is_partitioned(weight):
            return weight.detach().clone()
        copy = torch.empty(0)
        vars(copy).update(ds_tensor=_shard(weight).clone(), ds_shape=_shape(weight))
        return copy

    @contextmanager
    def _swapped(self, swaps: WeightSwaps) -> Iterator[None]:
        if self.is_gathered:
            swaps = [(weight, self.read(frozen)) for weight, frozen in swaps]
        else:
            swaps = [(_shard(weight), _shard(frozen)) for weight, frozen in swaps]
        self._free()
        with super()._swapped(swaps):
            yield
            self._free()

    @property
    def _optimizer(self) -> Any:
        return self._engine.optimizer

    @property
    def _step_counters(self) -> list[Tensor]:
        """Adam's step counts, one for each of the flat tensors that stand for the weights."""
        return [state["step"] for state in self._optimizer.state.values()]

    def _free(self) -> None:
        """Free what stage 3 has kept gathered, without the engine's own garbage collection."""
        if self.settings.stage == 3 and not self.is_gathered:
            self._optimizer.empty_partition_cache()

    def _lightning_strategy(self) -> dict[str, Any]:
        is_lowered = self.policy.precision.weights != torch.float32
        precision = "bf16-mixed" if is_lowered else "32-true"
        return {"strategy": ZeroStrategy(self._engine), "precision": precision}

    def _reset_optimizer(self) -> None:
        for state in self._optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def _start_engine(self) -> None:
        parts = self.policy, self.new_optimizer(), self.settings, self.max_grad_norm, self.device
        self._engine = start_engine(*parts)

    def _leave_engine(self, value_of: Callable[[Tensor], Tensor]) -> None:
        """End the engine, and give the policy ordinary weights with these values."""
        self._free()
        values = {weight: value_of(weight) for weight in self.policy.parameters()}
        self._engine.destroy()
        self._replace_weights(values.pop)
        del self._engine
        gc.collect()


def _is_partitioned(weight: Tensor) -> bool:
    """Say whether stage 3 has divided this weight, or the one that it is a frozen copy of."""
    return hasattr(weight, "ds_tensor")


def _shape(weight: Tensor) -> torch.Size:
    """Return the shape of the whole weight, even while it is partitioned."""
    return getattr(weight, "ds_shape", weight.shape)


def _shard(weight: Tensor) -> Tensor:
    """Return this rank's part of a weight, which is all of it unless it is partitioned."""
    return getattr(weight, "ds_tensor", weight)


def _rank_slice(whole: Tensor) -> Tensor:
    """Return this rank's part of a weight, which stage 3 cuts evenly, padding the last part."""
    size = math.ceil(whole.numel() / ranks.world_size())
    part = whole.flatten()[size * ranks.rank() :][:size]
    return F.pad(part, (0, size - len(part)))


def _set(weight: Tensor, whole: Tensor, what: str, *key: str) -> None:
    """Set a weight's master copy or optimiser state in the engine.

    Stage 3 is given this rank's part, since `safe_set_full_*` fails on a weight that needs padding.
    """
    scope, value = ("local", _rank_slice(whole)) if _is_partitioned(weight) else ("full", whole)
    getattr(deepspeed.utils, f"safe_set_{scope}_{what}")(weight, value, *key)
