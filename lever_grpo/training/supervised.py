"""The stage before GRPO: reward-weighted cross-entropy (RCE) on stored groups.

SFT is the case where each group is one target. Run folders call this stage `pretrain`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lever_grpo.algorithm import rce_loss, rce_temperature, rce_weights
from lever_grpo.config.language import Sft
from lever_grpo.config.selector import Rce
from lever_grpo.policies.micro_batches import MicroBatch
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import console
from lever_grpo.training.data import StageData
from lever_grpo.training.metrics import group_metrics
from lever_grpo.training.module import StageModule
from lever_grpo.training.plan import Batch, Epochs, Plan


class SupervisedModule(StageModule):
    """Trains a policy to reproduce stored rollouts, each in proportion to its reward's softmax."""

    stage = "pretrain"
    progress_metrics = (("loss", "loss"),)

    def __init__(self, context: RunContext, settings: Rce | Sft, temperature: float) -> None:
        super().__init__(context)
        self.settings = settings
        self.temperature = temperature
        self.title = settings.title
        self.eval_every = settings.eval_every
        self.peak_lr = settings.lr
        self.max_steps = settings.max_steps

    def training_step(self, batch: Batch) -> dict[str, Any]:
        index = self.steps_done
        groups = [
            replace(group, example=self.task.augment(group.example, (self.stage, index, slot)))
            for slot, group in enumerate(self.groups[position] for position in batch.positions)
        ]
        start, end = self.settings.temp_start, self.settings.temp_end
        tau = rce_temperature(index, self.data.total_steps, start, end)
        weights = torch.cat([rce_weights(group.rewards, tau) for group in groups])  # [rows]
        weights = (weights * self.task_weights(groups) / len(groups)).to(self.strategy.device)
        chosen_count = sum(rollout.chosen_count for group in groups for rollout in group.rollouts)

        def compute_loss(part: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
            output = self.strategy.forward(part.examples, part.rollouts, self.temperature)
            loss = rce_loss(output.log_probs, output.loss_mask, weights[part.rows])
            unweighted = -output.log_probs.where(output.loss_mask, 0).sum()
            return loss, {"loss/per_action": unweighted / chosen_count}

        metrics = group_metrics(groups) | {"epoch": batch.epoch, "temperature": tau, "kl": None}
        return self.end_step(groups, metrics | self.optimize(groups, compute_loss))

    def prepare(self, saved: Mapping[str, Any] | None) -> None:
        super().prepare(saved)
        stored = [group.scored() for group in self.task.stored_groups()]
        skips_failed = self.settings.skip_failed_groups
        self.groups = [x for x in stored if (x.success if skips_failed else x.results)]
        plan = Plan()
        if self.groups:
            epochs = Epochs(
                [group.example for group in self.groups],
                self.settings.prompts_per_step,
                seed=(self.config.seed, self.stage),
                mix=self.config.tasks,
                epochs=self.settings.epochs,
                limit=self.settings.max_steps,
            )
            plan = Plan([epochs])
        else:
            console.warn(f"None of the {len(stored)} groups has a correct sample for {self.title}.")
        self.data = StageData(plan, self.task.val, first_step=self.steps_done)
