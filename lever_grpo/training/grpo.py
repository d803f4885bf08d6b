"""The GRPO stage, for any policy: rollouts, advantages, the loss and the update."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lever_grpo import algorithm
from lever_grpo.algorithm.loss import LossFunction, LossInputs
from lever_grpo.config.algorithm import AdaptiveKL, NoKL, Off
from lever_grpo.config.sampler import VllmSampling
from lever_grpo.core.rollouts import Group, Rollout
from lever_grpo.core.steps import Step
from lever_grpo.policies.protocol import PolicyOutput
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import console
from lever_grpo.training.advantages import StepAdvantages, mean_by_rollout
from lever_grpo.training.groups import GroupCollector
from lever_grpo.training.metrics import (
    advantage_metrics,
    group_metrics,
    importance_metrics,
    loss_metrics,
    staleness,
    with_effective_sample_size,
)
from lever_grpo.training.module import StageModule
from lever_grpo.training.old_policy import OldPolicy
from lever_grpo.training.plan import Batch


@dataclass
class TrainBatch:
    """One optimiser step's groups, with an advantage and a loss weight for each rollout."""

    groups: list[Group]
    rollouts: list[Rollout]  # those of all groups, in order: the step's rows
    advantages: Tensor  # [rows, 1], or [rows, actions] if each action has its own
    loss_weights: Tensor  # [rows]: of each action in the row, over the whole step's denominator
    old_log_probs: dict[int, Tensor] = field(default_factory=dict)  # by row: [actions]
    is_fresh: bool = True  # whether the weights are still those that sampled the rollouts

    def loss_inputs(self, output: PolicyOutput, rows: list[int], beta: float) -> LossInputs:
        """Put the policy's output for some rows together with what else their loss needs."""
        # Fresh rollouts have no old log-probs yet. The weights that sampled them also make their
        # first pass here, so that pass supplies them, with no extra work and no rounding gap.
        if self.is_fresh:
            for row, log_probs in zip(rows, output.log_probs.detach(), strict=True):
                self.old_log_probs[row] = log_probs[: len(self.rollouts[row].actions)]
        sampled = [torch.tensor(self.rollouts[row].log_probs or ()) for row in rows]
        width = output.log_probs.shape[1]

        def padded(values: list[Tensor]) -> Tensor:
            return pad_sequence(values, batch_first=True).to(output.log_probs)

        return LossInputs(
            log_probs=output.log_probs,
            old_log_probs=padded([self.old_log_probs[row] for row in rows]),
            sampler_log_probs=padded(sampled) if all(map(len, sampled)) else None,
            reference_log_probs=output.reference_log_probs,
            entropy=output.entropy,
            kl=output.kl,
            beta=beta,
            advantages=self.advantages[rows, :width].expand(-1, width),
            loss_mask=output.loss_mask,
            loss_weights=self.loss_weights[rows],
        )


class GRPOModule(StageModule):
    """Trains a policy toward the rollouts that did better than the rest of their group."""

    stage = "grpo"
    progress_metrics = (("reward", "reward/mean"), ("live", "groups/live"), ("kl", "kl"))
    title = "GRPO"

    def __init__(self, context: RunContext, estimator: StepAdvantages, loss: LossFunction) -> None:
        super().__init__(context)
        config = context.config
        self.settings, self.temperature = config.grpo, context.temperature
        self.eval_every, self.peak_lr = config.grpo.eval_every, config.grpo.lr
        self.max_steps = config.grpo.max_steps
        self.estimator, self.loss = estimator, loss
        self.is_off_policy = not context.sampler.draws_from_policy
        self.collector = GroupCollector(context, self.timed)
        self.old_policy = OldPolicy(context)
        self.beta = 0.0 if isinstance(config.kl, NoKL) else config.kl.beta
        self.success_rates: list[float] | None = None  # of each example, for the curriculum
        self.decay_from: tuple[int, float] | None = None  # a step and its rate, once extended

    def train_on(self, batch: Batch, index: int) -> list[Step]:
        self.task.begin_step(self.steps_done, self.total_steps, batch.epoch)
        groups, replaced = self.collector.collect(self.plan, index)
        scored = [group.scored() for group in groups]
        estimates = self.estimator(scored)
        train_batch = self._train_batch(scored, estimates)
        advantages = list(map(mean_by_rollout, estimates, scored))

        metrics = group_metrics(groups) | advantage_metrics(advantages)
        metrics |= {"epoch": batch.epoch, "online": int(batch.online), "groups/replaced": replaced}
        if isinstance(self.config.sampler, VllmSampling):
            updates = staleness(groups, self.strategy.weights_version)
            metrics["staleness"] = updates / self.settings.updates_per_rollout
        if not batch.online:
            with self.timed("old_policy"):
                self.old_policy.refresh(self.collector.stored_groups, batch.epoch)
            train_batch.old_log_probs = self.old_policy.log_probs_by_row(train_batch.groups)
            train_batch.is_fresh = False
            metrics["reward/expected"] = self.old_policy.expected_reward(scored)

        steps, compute_loss = [], partial(self._compute_loss, train_batch)
        for repeat in range(self.settings.updates_per_rollout):
            logged = metrics | {"kl": None, "beta": self.beta}
            update = self.optimize(
                train_batch.groups, compute_loss, self.learning_rate(self.steps_done)
            )
            logged |= with_effective_sample_size(update)
            train_batch.is_fresh = False
            self._adapt_beta(logged["kl"])
            steps.append(
                Step(
                    self.stage, self.title, self.steps_done, groups, logged, advantages, repeat > 0
                )
            )
        return steps

    def _train_batch(self, groups: Sequence[Group], advantages: Sequence[Tensor]) -> TrainBatch:
        """Weigh every rollout of the step, and leave out the groups that can have no gradient."""
        settings, device = self.settings, self.strategy.device
        lengths = [
            0 if rollout.truncated and settings.mask_truncated else rollout.chosen_count
            for group in groups
            for rollout in group.rollouts
        ]
        limit = self.policy.max_actions
        weights = algorithm.row_weights(torch.tensor(lengths), settings.reduction, limit)
        weights = weights * self.task_weights(groups)
        # With no KL or entropy term a tied group has no gradient. It stays in the denominator.
        needs_all = self.beta or settings.entropy_coef or self.config.loss.is_own
        needed = [len(values) > 0 and bool(needs_all or values.any()) for values in advantages]
        rows = torch.tensor(needed).repeat_interleave(torch.tensor(list(map(len, advantages))))
        kept = list(compress(groups, needed))
        rollouts = [rollout for group in kept for rollout in group.rollouts]
        row_advantages = torch.column_stack([torch.cat([*advantages])[rows]])
        return TrainBatch(kept, rollouts, row_advantages.to(device), weights[rows].to(device))

    def _compute_loss(
        self, batch: TrainBatch, output: PolicyOutput, rows: list[int]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        inputs, sampler = batch.loss_inputs(output, rows, self.beta), self.config.sampler
        chosen_in_step, metrics = sum(rollout.chosen_count for rollout in batch.rollouts), {}
        is_estimated = output.all_log_probs is None
        if self.settings.kl_bias_correction and inputs.kl is not None and is_estimated:
            inputs = replace(inputs, kl=inputs.kl * inputs.ratio())
        if self.is_off_policy and sampler.correction != "none":
            assert inputs.sampler_log_probs is not None
            log_probs = inputs.old_log_probs, inputs.sampler_log_probs, inputs.loss_mask
            found = algorithm.importance_weights(*log_probs, sampler.correction, sampler.max_weight)
            inputs = replace(inputs, importance_weights=found.weights)
            metrics = importance_metrics(found, inputs.loss_mask, chosen_in_step)
        loss = self.loss(inputs)
        rollouts = [batch.rollouts[row] for row in rows]
        return loss.total, metrics | loss_metrics(inputs, loss, rollouts, chosen_in_step)

    def learning_rate(self, step: int) -> float:
        lr, steps = self.config.lr, self.total_steps
        if self.decay_from is None:
            factor = algorithm.lr_factor(step, steps, lr.name, lr.warmup_steps, lr.floor)
            return self.peak_lr * factor
        first, rate = self.decay_from
        floor = lr.floor * self.peak_lr / rate
        return rate * algorithm.lr_factor(step - first, steps - first, lr.name, floor=floor)

    def _adapt_beta(self, kl: float | None) -> None:
        rule = self.config.kl
        if isinstance(rule, AdaptiveKL) and kl is not None and math.isfinite(kl):
            bounds = (rule.min_beta, rule.max_beta)
            self.beta = algorithm.adapt_beta(self.beta, kl, rule.target, rule.rate, bounds)

    def prepare(self, saved: Mapping[str, Any] | None) -> None:
        super().prepare(saved)
        if not isinstance(self.config.kl, NoKL):
            self.strategy.snapshot_reference(saved["reference"] if saved else None)
        if saved is not None:
            if isinstance(self.config.kl, AdaptiveKL):  # a branch's parent may have had no KL term
                self.beta = saved["beta"] or self.beta
            self.success_rates = saved["success"]
            self.old_policy.load_state_dict(saved["old_policy"])
        if self.success_rates is None and not isinstance(self.config.curriculum, Off):
            self.success_rates = self.collector.success_rates()
        self.plan = self.collector.plan(self.success_rates)
        self.total_steps = steps = len(self.plan) * self.settings.updates_per_rollout
        if steps < (self.max_steps or 0):
            console.warn(f"grpo.epochs ends GRPO at step {steps}, before grpo.max_steps.")
        if saved is not None and not self.finished:
            self._continue_schedule(saved)
            self._explain_rate(saved.get("lr"))

    def _continue_schedule(self, saved: Mapping[str, Any]) -> None:
        """Have the rate decay on from the last step's, if the stage's length has changed."""
        lr, last_step = self.config.lr, self.steps_done - 1
        self.decay_from, rate = saved.get("decay_from"), saved.get("lr")
        has_jumped = rate and not math.isclose(rate, self.learning_rate(last_step))
        if has_jumped and lr.on_extension == "continue" and last_step >= lr.warmup_steps:
            self.decay_from = last_step, saved["lr"]

    def _explain_rate(self, latest: float | None) -> None:
        """Say what the learning rate will do from here on, unless it stays what it was."""
        step, last_step = self.steps_done, self.total_steps - 1
        if (first := self.learning_rate(step)) == (
            last := self.learning_rate(last_step)
        ) and latest in (None, first):
            return
        before = f"was {latest:.3g} at step {step}. It " if latest else ""
        console.say(
            f"The learning rate {before}is {first:.3g} at step {step + 1}, and under "
            f"lr={self.config.lr.name} is {last:.3g} at step {last_step + 1}."
        )

    def branching(self, parent: Mapping[str, Any]) -> dict[str, Any]:
        """Return another run's checkpoint as a state that this run's settings can go on from."""
        if parent["reference"] is None and not isinstance(self.config.kl, NoKL):
            console.say("The parent had no KL term, so the reference is the policy at the branch.")
        cursor = parent["steps_done"] // self.settings.updates_per_rollout
        schedule = {"lr": None, "decay_from": None}  # a branch has the one that its settings give
        return {**parent, **schedule, "cursor": cursor, "old_policy": self.old_policy.state_dict()}

    def training_state(self) -> dict[str, Any]:
        return super().training_state() | {
            "reference": self.strategy.reference_state_dict(),
            "old_policy": self.old_policy.state_dict(),
            "lr": self.learning_rate(self.steps_done - 1),
            "decay_from": self.decay_from,
            "beta": self.beta,
            "success": self.success_rates,
        }
