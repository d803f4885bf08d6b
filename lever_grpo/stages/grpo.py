"""The GRPO stage, for any policy."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lever_grpo import algorithm
from lever_grpo.algorithm.advantages import Estimator
from lever_grpo.config.schema import AdaptiveKL, Clip, Config, Off
from lever_grpo.groups import Group
from lever_grpo.policies.protocol import Policy, Scores
from lever_grpo.stages.metrics import advantage_metrics, group_metrics
from lever_grpo.stages.module import Metrics, StageModule
from lever_grpo.stages.old_policy import OldPolicy, RowLogProbs, fill_in
from lever_grpo.stages.plan import Batch, batches
from lever_grpo.stages.rollouts import Rollouts
from lever_grpo.tasks.protocol import Task


class GRPOModule(StageModule):
    stage = "grpo"
    headline = ("reward/mean", "groups/live", "kl")
    title = "GRPO"

    def __init__(
        self, policy: Policy[Any], task: Task[Any], config: Config, estimator: Estimator
    ) -> None:
        super().__init__(policy, config)
        self.task = task
        self.settings = config.grpo
        self.eval_every = config.grpo.eval_every
        self.advantages_of = partial(
            algorithm.advantages,
            estimator=estimator,
            scale=config.advantage.scale,
            limit=config.advantage.limit,
        )
        self.rollouts = Rollouts(policy, task, config, self.timed)
        self.old_policy = OldPolicy(policy, config.optimizer.micro_batch_size)
        self.beta = 0.0 if isinstance(config.kl, Off) else config.kl.beta
        self.success: list[float] | None = None  # of each example, for the curriculum

    def training_step(self, index: int) -> dict[str, Any]:
        batch = self.plan[index]
        sampled, replaced = self.rollouts.for_batch(batch, index)
        groups = [group.scored() for group in sampled]
        advantages = [self.advantages_of(group.rewards) for group in groups]
        metrics = group_metrics(sampled) | advantage_metrics(advantages)
        metrics |= {"epoch": batch.epoch, "online": int(batch.online), "groups/replaced": replaced}
        old: RowLogProbs = {}
        if not batch.online:
            with self.timed("old_policy"):
                old = self.old_policy.of(groups, self.rollouts.stored, batch.epoch)
            metrics["reward/expected"] = self.old_policy.expected_reward(groups)
        updates = range(self.settings.updates_per_rollout)
        steps = [self._learn(groups, torch.cat(advantages), old) for _ in updates]
        return {"steps": [metrics | step for step in steps]}

    def _learn(self, groups: Sequence[Group], advantages: Tensor, old: RowLogProbs) -> Metrics:
        settings, clip, policy = self.settings, self.config.clip, self.policy
        lengths = torch.tensor(
            [len(sample.actions) for group in groups for sample in group.samples]
        )
        weights = algorithm.row_weights(lengths, settings.reduction, policy.max_actions)
        weights = (weights * self.task_weights(groups)).to(self.device)  # [rows]
        advantages, actions = advantages.to(self.device), int(lengths.sum())

        def loss_part(scores: Scores, rows: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
            loss = algorithm.grpo_loss(
                scores.log_probs,
                fill_in(old, rows, scores.log_probs),
                scores.mask,
                advantages[rows],
                weights[rows],
                clip=(clip.low, clip.high) if isinstance(clip, Clip) else None,
                level="token" if settings.ratio == "token" else policy.sequence_ratio,
                kl=scores.kl,
                beta=self.beta,
                entropy=scores.entropy,
                entropy_coef=settings.entropy_coef,
            )
            watched = {"ratio": loss.ratio, "clipped": loss.clipped, "entropy": scores.entropy}
            watched |= {} if scores.kl is None else {"kl": scores.kl}
            means = {name: (value * scores.mask).sum() / actions for name, value in watched.items()}
            return loss.total, {"loss": loss.total, "loss/policy": loss.policy, **means}

        metrics = {"kl": None, "beta": self.beta} | self.update(groups, loss_part, self._lr())
        self._adapt_beta(metrics["kl"])
        return metrics

    def _lr(self) -> float:
        lr = self.config.lr
        factor = algorithm.lr_factor(
            self.steps_done, self.total_steps, lr.name, lr.warmup_steps, lr.floor
        )
        return self.settings.lr * factor

    def _adapt_beta(self, kl: float | None) -> None:
        rule = self.config.kl
        if isinstance(rule, AdaptiveKL) and kl is not None and math.isfinite(kl):
            bounds = (rule.min_beta, rule.max_beta)
            self.beta = algorithm.adapt_beta(self.beta, kl, rule.target, rule.rate, bounds)

    def prepare(self, saved: Mapping[str, Any] | None) -> None:
        super().prepare(saved)
        if not isinstance(self.config.kl, Off):
            self.policy.take_reference(saved["reference"] if saved else None)
        if saved is not None:
            self.beta, self.success = saved["beta"], saved["success"]
            self.old_policy.restore(saved["old_policy"])
        elif not isinstance(self.config.curriculum, Off):
            self.success = self._measure_success()
        updates, most = self.settings.updates_per_rollout, self.settings.max_steps
        self.plan = list(itertools.islice(self._batches(), most and most // updates))
        self.total_steps = len(self.plan) * updates

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {
            "reference": self.policy.reference_weights(),
            "old_policy": self.old_policy.snapshot(),
            "beta": self.beta,
            "success": self.success,
        }

    def _measure_success(self) -> list[float]:
        if self.settings.mode == "online":
            return self.rollouts.success_rates()
        return [group.success for group in self.rollouts.stored]

    def _batches(self) -> Iterator[Batch]:
        config, settings, online = self.config, self.settings, self.settings.mode == "online"
        draw = partial(
            batches,
            size=settings.prompts_per_step,
            seed=(config.seed, self.stage),
            mix=config.tasks,
        )
        yield from draw(
            self.task.train if online else [group.example for group in self.rollouts.stored],
            epochs=settings.epochs,
            online=online,
            curriculum=config.curriculum,
            success=self.success,
        )
        if settings.online_steps:
            fresh = draw(
                self.task.train, epochs=None, first_epoch=settings.epochs or 0, online=True
            )
            yield from itertools.islice(
                fresh, settings.online_steps // settings.updates_per_rollout
            )
