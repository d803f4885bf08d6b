"""The base of both training stages: a position in the data, and one optimiser step over groups."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from lever_grpo.config.schema import TaskMix
from lever_grpo.core.rollouts import Group
from lever_grpo.core.steps import Step
from lever_grpo.errors import UserError
from lever_grpo.policies.memory_plan import is_out_of_memory
from lever_grpo.policies.micro_batches import MicroBatch, micro_batches
from lever_grpo.policies.protocol import PolicyOutput, Stage
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import console, ranks
from lever_grpo.training.metrics import Metrics
from lever_grpo.training.plan import Batch, Plan

# From a micro-batch's log-probs and its rows in the step, to its shares of the loss and metrics.
MicroBatchLoss = Callable[[PolicyOutput, list[int]], tuple[Tensor, dict[str, Tensor]]]

_SHARDED_OUT_OF_MEMORY = (
    "The update ran out of memory, and a sharded step can't be repeated. Resume with a lower "
    "execution.memory_gb or optimizer.micro_batch_size."
)


class StageModule(LightningModule):
    """Works through a plan of batches. A subclass says how to train on each, in `train_on`."""

    stage: ClassVar[Stage]
    progress_metrics: ClassVar[Sequence[tuple[str, str]]]  # labels and metrics, for the bar
    title: str
    temperature: float  # at which log-probs are computed
    eval_every: int
    peak_lr: float
    max_steps: int | None
    plan: Plan
    total_steps: int

    def __init__(self, context: RunContext) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.policy, self.strategy = context.policy, context.strategy
        self.config, self.task = context.config, context.task
        self.batches_done = self.steps_done = 0
        self.is_mid_batch = False  # the weights have moved on a batch that is not done
        self._saved: Mapping[str, Any] | None = None  # held until the optimiser exists
        self._seconds: Counter[str] = Counter()

    def train_on(self, batch: Batch, index: int) -> list[Step]:
        """Make the optimiser steps for the plan's batch at `index`, and return their records."""
        raise NotImplementedError

    def learning_rate(self, step: int) -> float:
        """Return the rate of the optimiser step that follows this many."""
        return self.peak_lr

    def training_step(self, index: int) -> dict[str, list[Step]]:
        """Train on one batch of the plan. Callbacks find its optimiser steps under `steps`."""
        self._seconds.clear()
        self._step_began = time.perf_counter()
        steps = self.train_on(self.plan[index], index)
        self.batches_done, self.is_mid_batch = index + 1, False
        return {"steps": steps}

    def optimize(self, groups: Sequence[Group], compute_loss: MicroBatchLoss, lr: float) -> Metrics:
        """Make one optimiser step on groups that every rank holds, and return its metrics.

        All ranks repeat the step if one runs out of memory, or if a float16 gradient overflows.
        """
        with self.timed("update"):
            for loss_scale in self.strategy.loss_scales(self.steps_done):
                totals = self._accumulate_gradient(groups, compute_loss, loss_scale)
                self.is_mid_batch = True
                if math.isfinite(grad_norm := self.strategy.step(lr)):
                    break
        self.steps_done += 1
        return {**totals, "grad_norm": grad_norm, "lr": lr, **self._take_times()}

    def _accumulate_gradient(
        self, groups: Sequence[Group], compute_loss: MicroBatchLoss, loss_scale: float
    ) -> Counter[str]:
        """Sum the gradient and the metrics over micro-batches and ranks, shrinking if need be."""

        def describe_passes() -> object:
            by_rank = (self._micro_batches(groups, rank) for rank in range(ranks.world_size()))
            recomputes = self.policy.memory.recomputes
            return [(x.rows, recomputes(x.examples, x.rollouts)) for x in chain(*by_rank)]

        while True:
            parts = self._micro_batches(groups, ranks.rank())
            by_rank = ranks.all_gather(self._try_backward(parts, compute_loss, loss_scale))
            if None not in by_rank:
                break
            self.policy.zero_grad()
            self.policy.memory.shrink("update", describe_passes)
            console.warn("The update ran out of memory, and starts again with smaller passes.")
        self.strategy.reduce_gradient(self)
        totals: Counter[str] = Counter()
        for rank_sums in by_rank:
            totals.update(rank_sums)
        return totals

    def _try_backward(
        self, parts: list[MicroBatch], compute_loss: MicroBatchLoss, loss_scale: float
    ) -> dict[str, float] | None:
        """Run this rank's passes. Return its shares of the metrics, or None if memory ran out."""
        sums: dict[str, Any] = {}
        scale = loss_scale * ranks.world_size()  # ranks average, and the shares are meant to add up
        with ranks.crash_on_error(), self.strategy.accumulating():
            try:
                for part in parts:
                    output = self.strategy.compute_logprobs(
                        part.examples, part.rollouts, self.temperature
                    )
                    loss, shares = compute_loss(output, part.rows)
                    self.manual_backward(loss * (0 if part.is_filler else scale))
                    for name, share in () if part.is_filler else shares.items():
                        sums[name] = sums.get(name, 0) + share.detach()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.policy.is_sharded:  # the other ranks are waiting inside their own pass
                    raise UserError(_SHARDED_OUT_OF_MEMORY) from None
                return None
        return {name: float(total) for name, total in sums.items()}

    def _micro_batches(self, groups: Sequence[Group], rank: int) -> list[MicroBatch]:
        limit = self.policy.memory.micro_batch_limit(groups, self.config.optimizer.micro_batch_size)
        mixed = self.policy.mixes_groups or not self.policy.is_sharded
        return micro_batches(groups, limit, rank, ranks.world_size(), mixed)

    def prepare(self, saved: Mapping[str, Any] | None) -> None:
        """Get ready to train, afresh or from a `training_state`. Subclasses add the plan."""
        self.strategy.begin_stage(self.stage)
        self.eval()  # dropout would put noise into the ratio and the KL
        if saved is not None:
            self.strategy.load_state_dict(saved["weights"])
            self.batches_done, self.steps_done = saved["cursor"], saved["steps_done"]
            self._saved = saved
            self.strategy.loss_scale = saved.get("loss_scale", self.strategy.loss_scale)
            if (memory := saved.get("memory")) and memory["settings"] == self._memory_settings():
                self.policy.memory.halvings = dict(memory["halvings"][ranks.rank()])

    @property
    def finished(self) -> bool:
        """Whether every batch of the plan has been trained on."""
        return self.batches_done >= len(self.plan)

    def drop_saved_state(self) -> None:
        """Free the checkpoint that `prepare` was given, when nothing is left to train."""
        self._saved = None

    def training_state(self) -> dict[str, Any]:
        """Return what a checkpoint needs to resume. Every rank calls it."""
        return {
            "weights": self.strategy.state_dict(),
            "optimizer": self.strategy.optimizer_state(),
            "cursor": self.batches_done,
            "steps_done": self.steps_done,
            "loss_scale": self.strategy.loss_scale,
            "memory": {
                "settings": self._memory_settings(),
                "halvings": ranks.all_gather(self.policy.memory.halvings),
            },
        }

    def _memory_settings(self) -> list[float | None]:
        """Return what has to be unchanged for a resumed run to keep its shrunken batches."""
        return [
            self.policy.memory.budget,
            self.config.optimizer.micro_batch_size,
            ranks.world_size(),
        ]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.strategy.new_optimizer()

    def configure_model(self) -> None:
        """Do nothing. Lightning's FSDP needs this hook, but the policy is sharded already."""

    def on_train_start(self) -> None:
        saved, self._saved = self._saved, None
        if saved is not None:
            self.strategy.restore_optimizer(self._reindexed_optimizer(saved))

    def _reindexed_optimizer(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a checkpoint's optimiser state, without that of weights which no longer train.

        Earlier releases listed a vision tower's weights as trainable even in a run on text.
        """
        names, current = list(saved["weights"]), list(self.policy.trainable_state_dict())
        state = saved["optimizer"]["state"]
        if len(names) > len(current):
            index_of = {name: index for index, name in enumerate(current)}
            state = {index_of[names[i]]: state[i] for i in state if names[i] in index_of}
        return {"state": state}

    def train_dataloader(self) -> DataLoader[int]:
        remaining: Any = range(self.batches_done, len(self.plan))
        return DataLoader(remaining, batch_size=None)

    def task_weights(self, groups: Sequence[Group]) -> Tensor:
        """Return the configured weight of each rollout's task, [rows]."""
        tasks = [group.example.task for group in groups for _ in group.rollouts]
        return torch.tensor([self.config.tasks.get(task, TaskMix()).weight for task in tasks])

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the time spent inside to this step's metric `time/PHASE`."""
        began, trainer = time.perf_counter(), self._trainer
        with trainer.profiler.profile(phase) if trainer else contextlib.nullcontext():  # type: ignore[attr-defined]
            yield
        self._seconds[f"time/{phase}"] += time.perf_counter() - began  # type: ignore[assignment]

    def _take_times(self) -> Metrics:
        """Return the step's timings, and start the clock for the next."""
        now = time.perf_counter()
        times: Metrics = {**self._seconds, "time/step": now - self._step_began}
        self._seconds.clear()
        self._step_began = now
        return times
