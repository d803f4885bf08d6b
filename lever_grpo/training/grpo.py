"""The LightningModule of GRPO, for any policy: rollouts, advantages, the loss and the update."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lever_grpo import algorithm
from lever_grpo.algorithm.loss import LossFunction
from lever_grpo.config.algorithm import AdaptiveKL, NoKL
from lever_grpo.core.rollouts import Group
from lever_grpo.policies.micro_batches import MicroBatch
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import console
from lever_grpo.strategies.reference import Reference, with_kl
from lever_grpo.training import metrics
from lever_grpo.training.advantages import StepAdvantages, mean_by_rollout
from lever_grpo.training.curriculum import measures_first
from lever_grpo.training.data import StageData
from lever_grpo.training.distillation import distilled
from lever_grpo.training.groups import GroupCollector
from lever_grpo.training.learning_rate import LearningRate
from lever_grpo.training.module import StageModule
from lever_grpo.training.old_policy import OldPolicy
from lever_grpo.training.plan import Batch
from lever_grpo.training.train_batch import TrainBatch


class GRPOModule(StageModule):
    """Trains `policy` toward the rollouts that did better than the rest of their group.

    The KL term holds it near `reference`, which is the policy as this stage began, or None under
    `kl=none`.
    """

    stage = "grpo"
    progress_metrics = (
        ("reward", "reward/mean"),
        ("reward", "reward/expected"),  # the policy's own, where the groups are stored ones
        ("live", "groups/live"),
        ("kl", "kl"),
    )
    title = "GRPO"

    def __init__(self, context: RunContext, estimator: StepAdvantages, loss: LossFunction) -> None:
        super().__init__(context)
        self.settings = self.config.grpo
        self.eval_every = self.settings.eval_every
        self.peak_lr = self.settings.lr
        self.max_steps = self.settings.max_steps
        self.estimator = estimator
        self.loss = loss
        self.collector = GroupCollector(context, self.timed)
        self.old_policy = OldPolicy(context)
        self.beta = 0.0 if isinstance(self.config.kl, NoKL) else self.config.kl.beta
        self.success_rates: list[float] | None = None  # of each example, for the curriculum

    def training_step(self, batch: Batch) -> dict[str, Any]:
        """Make one optimiser step. A batch's rollouts serve `grpo.updates_per_rollout` of them."""
        if not self.is_mid_batch:
            # Sample a group of rollouts for each example, and reward them.
            self.task.begin_step(self.steps_done, self.data.total_steps, batch.epoch)
            index = self.steps_done // self.data.repeats
            self.groups, self.batch_metrics = self.collector.collect(self.data.plan, index)
            # A rollout's advantage is how much better it did than its group.
            scored = [group.scored() for group in self.groups]
            advantages = self.estimator(scored)
            if self.task.teacher:
                with self.timed("teacher"):
                    advantages, of_teacher = distilled(self.context, scored, advantages)
                self.batch_metrics |= of_teacher
            self.advantages = list(map(mean_by_rollout, advantages, scored))
            self.batch_metrics |= metrics.advantage_metrics(self.advantages)
            self.train_batch = self._train_batch(batch, scored, advantages)

        # Descend the clipped surrogate loss, with its KL penalty.
        update = self.optimize(self.train_batch.groups, self.compute_loss)
        self.train_batch.is_fresh = False
        logged = self.batch_metrics | {"kl": None, "beta": self.beta}
        logged |= metrics.with_effective_sample_size(update)
        self.batch_metrics |= {"count/samples": 0, "count/tokens": 0}  # for its further updates
        self._adapt_beta(logged["kl"])
        return self.end_step(self.groups, logged, self.advantages)

    def compute_loss(self, part: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a micro-batch's shares of the step's loss and metrics."""
        batch = self.train_batch
        arguments = part.examples, part.rollouts, self.context.temperature
        key = part.number, *part.rows
        # The reference never changes, so its pass serves all of the batch's updates.
        if self.reference and key not in batch.reference_outputs:
            batch.reference_outputs[key] = self.reference.compute_logprobs(*arguments)
        output = with_kl(self.strategy.forward(*arguments), batch.reference_outputs.get(key))
        inputs = batch.loss_inputs(output, part.rows, self.beta)
        is_kl_estimated = output.all_log_probs is None
        if self.settings.kl_bias_correction and inputs.kl is not None and is_kl_estimated:
            inputs = replace(inputs, kl=inputs.kl * inputs.ratio())

        shares = {}
        sampler = self.config.sampler
        is_off_policy = sampler.max_staleness or not self.context.sampler.draws_from_policy
        if sampler.correction != "none" and is_off_policy:
            assert inputs.sampler_log_probs is not None
            log_probs = inputs.old_log_probs, inputs.sampler_log_probs, inputs.loss_mask
            found = algorithm.importance_weights(*log_probs, sampler.correction, sampler.max_weight)
            inputs = replace(inputs, importance_weights=found.weights)
            shares = metrics.importance_metrics(found, inputs.loss_mask, batch.chosen_count)

        if len(self.task.names) > 1:
            tasks = [batch.tasks[row] for row in part.rows]
            shares |= metrics.task_entropies(inputs, tasks, batch.chosen_by_task)
        loss = self.loss(inputs)
        rollouts = [batch.rollouts[row] for row in part.rows]
        return loss.total, shares | metrics.loss_metrics(inputs, loss, rollouts, batch.chosen_count)

    def _train_batch(
        self, batch: Batch, groups: Sequence[Group], advantages: Sequence[Tensor]
    ) -> TrainBatch:
        """Weigh every rollout of the step, and give stored ones their old log-probs."""
        settings = self.settings
        lengths = [
            0 if rollout.truncated and settings.mask_truncated else rollout.chosen_count
            for group in groups
            for rollout in group.rollouts
        ]
        limit = self.policy.max_actions
        weights = algorithm.row_weights(torch.tensor(lengths), settings.reduction, limit)
        weights = weights * self.task_weights(groups)
        keeps_tied = bool(self.beta or settings.entropy_coef or self.config.loss.is_own)
        train_batch = TrainBatch(groups, advantages, weights, keeps_tied, self.strategy.device)
        if not batch.online:
            with self.timed("old_policy"):
                self.old_policy.refresh(self.collector.stored_groups, batch.epoch)
            train_batch.old_log_probs = self.old_policy.log_probs_by_row(train_batch.groups)
            train_batch.is_fresh = False
            self.batch_metrics["reward/expected"] = self.old_policy.expected_reward(groups)
        return train_batch

    def _adapt_beta(self, kl: float | None) -> None:
        rule = self.config.kl
        if isinstance(rule, AdaptiveKL) and kl is not None and math.isfinite(kl):
            bounds = (rule.min_beta, rule.max_beta)
            self.beta = algorithm.adapt_beta(self.beta, kl, rule.target, rule.rate, bounds)

    def learning_rate(self, step: int) -> float:
        return self.schedule.at(step)

    def prepare(self, saved: Mapping[str, Any] | None) -> None:
        super().prepare(saved)
        if not isinstance(self.config.kl, NoKL):
            self.reference = Reference(self.strategy, saved["reference"] if saved else None)
        if saved is not None:
            if isinstance(self.config.kl, AdaptiveKL):  # a branch's parent may have had no KL term
                self.beta = saved["beta"] or self.beta
            self.success_rates = saved["success"]
            self.old_policy.load_state_dict(saved["old_policy"])
            if self.collector.memory and saved.get("success_memory"):
                self.collector.memory.load_state_dict(saved["success_memory"])
        if self.success_rates is None and measures_first(self.config.curriculum):
            self.success_rates = self.collector.success_rates()

        plan = self.collector.plan(self.success_rates)
        repeats = self.settings.updates_per_rollout
        self.data = StageData(plan, self.task.val, repeats, self.steps_done)
        total = self.data.total_steps
        if total < (self.max_steps or 0):
            console.warn(f"grpo.epochs ends GRPO at step {total}, before grpo.max_steps.")
        self.schedule = LearningRate(self.config.lr, self.peak_lr, total)
        if saved is not None and not self.finished:
            self.schedule.decay_from = saved.get("decay_from")
            self.schedule.resume(self.steps_done, saved.get("lr"))

    def on_train_start(self) -> None:
        super().on_train_start()
        self.context.sampler.take_throughput()  # which is not the first step's

    def on_train_end(self) -> None:
        self.collector.cancel_ahead()

    def branching(self, parent: Mapping[str, Any]) -> dict[str, Any]:
        """Return another run's checkpoint as one that this run's settings can go on from."""
        if parent["reference"] is None and not isinstance(self.config.kl, NoKL):
            console.say("The parent had no KL term, so the reference is the policy at the branch.")
        afresh = {"lr": None, "decay_from": None, "ended_early_of": None}
        return {**parent, **afresh, "old_policy": self.old_policy.state_dict()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["reference"] = self.reference and self.reference.state_dict()
        checkpoint["old_policy"] = self.old_policy.state_dict()
        checkpoint["lr"] = self.learning_rate(self.steps_done - 1)
        checkpoint["decay_from"] = self.schedule.decay_from
        checkpoint["beta"] = self.beta
        checkpoint["success"] = self.success_rates
        checkpoint["success_memory"] = self.collector.memory and self.collector.memory.state_dict()
