"""The objects of a run, which `train` and `doctor` both start from."""

from dataclasses import dataclass
from typing import Any

import torch

from lever_grpo.algorithm.advantages import ESTIMATORS
from lever_grpo.config.functions import bind
from lever_grpo.config.schema import Config
from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.diagnostics.evidence import Patient
from lever_grpo.policies.protocol import Policy
from lever_grpo.recipes import recipe_for
from lever_grpo.runtime import ranks
from lever_grpo.stages.grpo import GRPOModule
from lever_grpo.stages.module import StageModule
from lever_grpo.stages.plan import check_tasks
from lever_grpo.stages.strategies import Replicas, spread
from lever_grpo.tasks.protocol import Task


@dataclass(frozen=True)
class Assembly:
    policy: Policy[Any]
    spread: Replicas
    task: Task[Any]
    stages: list[StageModule]
    doctor: Doctor


def assemble(config: Config, device: torch.device) -> Assembly:
    recipe, arguments = recipe_for(config), config.advantage.arguments("scale", "limit")
    estimator = bind("advantage", config.advantage.name, ESTIMATORS, arguments)
    policy, task = ranks.on_all(lambda: recipe.build(config, device))
    check_tasks(task.train, config.tasks, config.grpo.prompts_per_step)
    pretraining = recipe.pretraining(config, policy, task)
    stages = [] if pretraining is None else [pretraining]
    stages += [] if config.grpo.skipped else [GRPOModule(policy, task, config, estimator)]
    doctor = Doctor(Patient(config, policy, task), recipe.CHECKS)
    return Assembly(policy, spread(policy, config), task, stages, doctor)
