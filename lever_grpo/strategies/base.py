"""The trainer's side of a run: the policy's forward passes, its weights and its optimiser."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor
from torch.optim import Optimizer

from lever_grpo.config.schema import Config
from lever_grpo.policies.protocol import Policy, PolicyOutput, Result, Stage, Weights
from lever_grpo.strategies.launch import accelerator, cluster_environment

WeightSwaps = Sequence[tuple[Tensor, Tensor]]  # weights, each with the tensor to put in its place

_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE_LOSS_SCALE = 2.0**16, 100


class TrainStrategy:
    """Trains a policy that every rank holds whole: in one process, or under DDP.

    Subclasses shard it, and then most methods are collective calls. A checkpoint does not depend on
    how the weights were divided, so any strategy can resume any other's run.
    """

    trainer: Trainer  # the present stage's

    def __init__(self, policy: Policy[Any], config: Config) -> None:
        self.policy, self.settings = policy, config.trainer
        self.max_grad_norm = config.optimizer.max_grad_norm
        self.steps_unused = config.optimizer.steps_unused
        self.weight_decay = config.optimizer.weight_decay
        self.device = next(policy.parameters()).device
        self.weights_version = 0  # rises whenever the weights change
        self.loss_scale = _FIRST_LOSS_SCALE if policy.precision.weights == torch.float16 else 1.0

    def begin_stage(self, stage: Stage) -> None:
        """Make just the weights trainable that this stage trains."""
        self.policy.begin_stage(stage)

    def new_optimizer(self) -> Optimizer:
        """Return an optimiser for the weights that the present stage trains."""
        weights = self.policy.trainable_parameters()
        return torch.optim.AdamW(weights, weight_decay=self.weight_decay, fused=True)

    def accumulating(self) -> AbstractContextManager[Any]:
        """Keep DDP from reducing gradients within the block, so that a rank may fail alone."""
        strategy = self.trainer.strategy
        return strategy.block_backward_sync() if type(strategy) is DDPStrategy else nullcontext()

    def reduce_gradient(self, module: LightningModule) -> None:
        """Have DDP average the accumulated gradient, through a backward pass that adds nothing."""
        if type(self.trainer.strategy) is DDPStrategy:
            reached = (w for w in self.policy.trainable_parameters() if w.grad is not None)
            if (weight := next(reached, None)) is not None:
                module.manual_backward(weight.flatten()[:0].sum())

    def loss_scales(self, steps_done: int) -> Iterator[float]:
        """Yield loss scales for float16. The caller takes the next one after an overflow.

        Small gradients round to 0 in float16, so there the factor is as large as can be.
        """
        is_float16 = self.policy.precision.weights == torch.float16
        if is_float16 and steps_done and steps_done % _STEPS_TO_DOUBLE_LOSS_SCALE == 0:
            self.loss_scale *= 2
        first = self.loss_scale
        yield first
        while self.loss_scale > 1:
            self.loss_scale /= 2
            yield self.loss_scale
        self.loss_scale = first  # the scale was not the cause

    @property
    def lr(self) -> float:
        """The optimiser's learning rate, which a callback may change too."""
        return float(self._optimizer.param_groups[0]["lr"])

    @lr.setter
    def lr(self, rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = rate

    def step(self) -> float:
        """Unscale the gradient, clip it, apply it and clear it. Return its norm before clipping."""
        weights = self.policy.trainable_parameters()
        for weight in weights if self.loss_scale != 1 else ():
            if weight.grad is not None:
                weight.grad /= self.loss_scale
        # A sharded step can't leave a weight out, as Adam does with one that has no gradient.
        unused = [weight for weight in weights if weight.grad is None]
        for weight in unused if self.steps_unused and len(unused) < len(weights) else ():
            weight.grad = torch.zeros_like(weight)
        self._before_optimizer_step()
        norm = self.read(torch.nn.utils.clip_grad_norm_(weights, self.max_grad_norm or torch.inf))
        if norm.isfinite():  # one such step would ruin the weights and Adam's moments for good
            self._optimizer.step()
            self.weights_version += 1
        self._optimizer.zero_grad()
        return float(norm)

    def end_stage(self) -> None:
        """Free the stage's optimiser, and leave the policy ready for use."""
        self._reset_optimizer()
        self._after_fit()

    def _before_optimizer_step(self) -> None:
        """Call the hook in which Lightning's callbacks see the whole gradient, before clipping."""
        trainer: Any = self.trainer
        for callback in trainer.callbacks:
            callback.on_before_optimizer_step(trainer, trainer.lightning_module, self._optimizer)

    def _reset_optimizer(self) -> None:
        self._optimizer.state.clear()

    def frozen_copy(self, saved: Weights | None = None) -> Weights:
        """Return copies of the trainable weights, or of saved ones, for `swapped`."""
        weights = self.policy.trainable_state_dict()
        copies = {name: self._frozen_copy(weight) for name, weight in weights.items()}
        if saved is not None:
            self._write_all(copies, saved)
        return copies

    def swapped(self, frozen: Weights) -> AbstractContextManager[None]:
        """Put the result of `frozen_copy` in the trainable weights' place within the block."""
        weights = self.policy.trainable_state_dict()
        return self._swapped([(weights[name], frozen[name]) for name in weights])

    def state_dict(self) -> Weights:
        """Return copies of the trainable weights, on the CPU."""
        return self.copies_on_host(self.policy.trainable_state_dict())

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """Overwrite the trainable weights with what `state_dict` returned."""
        self._write_all(self.policy.trainable_state_dict(), saved)
        self.weights_version += 1

    def kept(self, weights: Weights) -> Weights:
        """Return a checkpoint's weights as `state_dict` would, and no longer tied to its file."""
        return {name: weight.clone() for name, weight in weights.items()}

    def allocate(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Return an empty tensor in the form that `state_dict` gives a weight on this rank."""
        return torch.empty(shape, dtype=dtype)

    def distance(self, first: Weights, second: Weights) -> float:
        """Return the Euclidean distance between two results of `state_dict`."""
        moves = (first[name].float() - second[name].float() for name in first)
        return math.hypot(*(float(move.norm()) for move in moves))

    def optimizer_state(self) -> dict[str, Any]:
        """Return Adam's step counts and moments, in torch's format."""
        return self._optimizer.state_dict()

    def restore_optimizer(self, saved: Mapping[str, Any]) -> None:
        """Load what `optimizer_state` returned, under this strategy or another."""
        # The saved tensors may be mapped from a file that the next checkpoint replaces.
        self._load_optimizer(deepcopy(saved["state"]))

    def _load_optimizer(self, state: Mapping[int, Any]) -> None:
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    def unsharded(self) -> AbstractContextManager[None]:
        """Make the weights whole within the block, so that each rank can run the policy alone."""
        return nullcontext()

    def probing(self) -> AbstractContextManager[None]:
        """Let `gradient_norms` work within the block."""
        return nullcontext()

    def gradient_norms(self, value: Tensor, weights: Sequence[Tensor]) -> list[float | None]:
        """Return the norm of a scalar's gradient on each weight, or None where that is unused.

        Every rank computes the same scalar. The optimiser sees nothing of it.
        """
        gradients = torch.autograd.grad(value, weights, allow_unused=True) if weights else ()
        return [None if grad is None else float(grad.norm()) for grad in gradients]

    def read(self, weight: Tensor) -> Tensor:
        """Return the whole of a weight that may be sharded, without gradient."""
        return weight.detach()

    def release(self) -> None:
        """Leave rank 0 with an unsharded policy to export. There is no training after this."""

    @property
    def _optimizer(self) -> Optimizer:
        return self.trainer.optimizers[0]

    def forward(self, *arguments: Any) -> PolicyOutput:
        """Run one pass of the policy. When it is sharded, every rank makes as many of them."""
        return self.run(partial(self.policy.compute_logprobs, *arguments))

    def run(self, work: Callable[[], Result]) -> Result:
        """Do work that runs the policy's model. When that is sharded, every rank does the same."""
        result: Result = self.policy(work)
        return result

    def _write(self, weight: Tensor, value: Tensor) -> None:
        """Overwrite a weight with a value that is whole, or as `state_dict` gave it."""
        weight.data.copy_(value)

    def _frozen_copy(self, weight: Tensor) -> Tensor:
        """Return a copy of a weight, in the form that `_swapped` can put in its place."""
        return weight.detach().clone()

    @contextmanager
    def _swapped(self, swaps: WeightSwaps) -> Iterator[None]:
        """Give each weight another tensor's values within the block."""
        originals = [weight.data for weight, _ in swaps]
        try:
            for weight, replacement in swaps:
                weight.data = replacement.to(weight.device)
            yield
        finally:
            for (weight, _), original in zip(swaps, originals, strict=True):
                weight.data = original

    def copies_on_host(self, weights: Weights) -> Weights:
        """Return copies of weights on the CPU, as a checkpoint takes them."""
        return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}

    def _write_all(self, weights: Weights, values: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._write(weight, values[name])

    def lightning_arguments(self) -> dict[str, Any]:
        """Return the `Trainer` arguments that select the devices and Lightning's own strategy."""
        return {
            "accelerator": accelerator(self.settings),
            "devices": self.settings.devices,
            "num_nodes": self.settings.num_nodes,
            "plugins": [cluster_environment(self.settings)],
            **self._lightning_strategy(),
        }

    def _lightning_strategy(self) -> dict[str, Any]:
        if self.settings.strategy == "single":
            return {}
        # A step need not reach every weight, and no buffer ever changes.
        return {"strategy": DDPStrategy(find_unused_parameters=True, broadcast_buffers=False)}

    def _after_fit(self) -> None:
        """Put the policy back on its device, since Lightning leaves it on the CPU."""
        self.policy.to(self.device)
