"""Building the objects of a run from its config, which `train` and `doctor` both start with."""

from functools import partial

import torch

from lever_grpo.config.schema import Config
from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.recipes import recipe_for
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import ranks
from lever_grpo.strategies import make_strategy
from lever_grpo.training.advantages import StepAdvantages
from lever_grpo.training.grpo import GRPOModule
from lever_grpo.training.losses import loss_function
from lever_grpo.training.module import StageModule
from lever_grpo.training.plan import check_tasks

Components = tuple[RunContext, list[StageModule], Doctor]  # the stages are in their order


def build_components(config: Config, device: torch.device) -> Components:
    """Load the data and the model, and build the stages that the config asks for."""
    recipe, estimator = recipe_for(config), StepAdvantages(config.advantage)
    loss_function(config, "token")  # so that a wrong name is refused before the model loads
    policy, task = ranks.on_all(lambda: recipe.build(config, device))
    check_tasks(task.train, config.tasks, config.grpo.prompts_per_step)
    strategy = make_strategy(policy, config, device)
    with torch.no_grad():
        ranks.on_all(lambda: strategy.run(partial(recipe.calibrate, policy, task)))
    runner = ranks.on_all(lambda: recipe.make_runner(config, policy, task))
    context = RunContext(config, task, runner, strategy)
    supervised = None if config.branch_from else recipe.supervised_stage(config, context)
    stages = [] if supervised is None else [supervised]
    if not config.grpo.skipped:
        stages.append(GRPOModule(context, estimator, loss_function(config, policy.sequence_ratio)))
    return context, stages, Doctor(context, recipe.CHECKS)
