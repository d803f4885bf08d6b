"""The recipe that puts a language model together with its data and its reward functions."""

from datetime import date
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.schema import Data
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.splits import Splits, data_changed_error, given_test
from lever_grpo.diagnostics.checks import episodes
from lever_grpo.diagnostics.checks.boundary import boundary_leak
from lever_grpo.diagnostics.checks.template import template_mismatch
from lever_grpo.diagnostics.doctor import PolicyChecks
from lever_grpo.engine.local.sampler import LocalSampler
from lever_grpo.engine.protocol import Sampler
from lever_grpo.engine.vllm.sampler import VllmSampler
from lever_grpo.episodes.multi_turn import MultiTurnRunner
from lever_grpo.episodes.rewards.combined import Rewards
from lever_grpo.episodes.rewards.judge import LlmJudge
from lever_grpo.episodes.rewards.reward_model import RewardModel
from lever_grpo.episodes.runner import Runner
from lever_grpo.episodes.teacher import TeacherReward
from lever_grpo.episodes.toolbox import Toolbox
from lever_grpo.errors import UserError
from lever_grpo.models.rope import fix_rotary_factors
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.recipes.model_source import ModelSource
from lever_grpo.recipes.other_models import other_models_bytes
from lever_grpo.recipes.teacher_source import load_teacher
from lever_grpo.runs.context import RunContext
from lever_grpo.runs.export import Export
from lever_grpo.runs.folder import start_date
from lever_grpo.runs.migration.records import stored_has_media
from lever_grpo.runs.migration.rows import data_settings, read_splits
from lever_grpo.runtime import allocator, console, ranks
from lever_grpo.runtime.garbage_collection import without_garbage_collection
from lever_grpo.tasks import custom
from lever_grpo.tasks.chat.episode_spec import for_episodes, with_environment_reward
from lever_grpo.tasks.chat.spec import TaskSpec, spec_for
from lever_grpo.tasks.chat.task import ChatTask
from lever_grpo.tasks.chat.trained import TrainedChatModel
from lever_grpo.tasks.chat.used_columns import check_rows
from lever_grpo.tasks.own import own_spec
from lever_grpo.training.module import StageModule
from lever_grpo.training.supervised import SupervisedModule
from lever_grpo.workers.placement import Workers

CHECKS = PolicyChecks(
    preflight=[template_mismatch, episodes.tools_ignored],
    rollout_checks=[episodes.observation_in_loss, boundary_leak],
    window_checks=[episodes.tool_failures, episodes.unparsed_calls],
)


def build(config: LanguageConfig, device: torch.device) -> tuple[LanguagePolicy, ChatTask]:
    """Load the language policy to train, and its task.

    The weights load last, once the rows and the reward functions are known to be sound.
    """
    with without_garbage_collection():
        source, task = load_task(config, device)
        _add_teacher(task, device)
        return source.load(device, is_sharded=config.trainer.shards_weights), task


def calibrate(policy: LanguagePolicy, task: ChatTask) -> None:
    """Fit the policy to its device and to the task's lengths, once it is where it will train."""
    policy.calibrate()
    policy.memory.overhead += other_models_bytes(policy.memory.config, policy.memory.tuning.is_gpu)
    policy.memory.check(task.longest_prompt)
    if policy.memory.is_tight_for_heap(task.longest_prompt):
        allocator.return_freed_tensors()
    elif not (policy.memory.tuning.is_gpu or policy.memory.config.trainer.shards_weights):
        allocator.keep_freed_tensors()
    fix_rotary_factors(policy.model, task.longest_sequence)


def load_task(config: LanguageConfig, device: torch.device) -> tuple[ModelSource, ChatTask]:
    """Load the task to train on, and all of the model but its weights."""
    today = ranks.on_rank_zero(lambda: start_date(config))
    spec = _spec(config, device)
    rewards = cache(partial(_rewards, config, spec, device))  # they load after the rows

    def read_checked_rows(data: Data) -> dict[str, list[ChatRow]]:
        rows = _read_rows(config, spec, data)
        check_rows([*chain(*rows.values())], config, spec, rewards())
        return rows

    splits = read_splits(config, read_checked_rows, spec.special)
    return _source_and_task(config, spec, splits, rewards(), config.init_from, today)


def make_runner(
    config: LanguageConfig, policy: LanguagePolicy, task: ChatTask | None = None
) -> Runner[Any]:
    """Build the runner with its sampler, for a task's prompts or else for any."""
    toolbox = task.spec.toolbox if task else None
    return _runner(policy, toolbox, config, _sampler(config, policy, task))


def supervised_stage(config: LanguageConfig, context: RunContext) -> StageModule | None:
    """Build the SFT stage, if any. Its targets were not sampled, so its temperature is 1."""
    return SupervisedModule(context, config.sft, 1.0) if config.sft.max_steps else None


def reopen(
    config: LanguageConfig, export: Export | None, device: torch.device
) -> tuple[LanguagePolicy, ChatTask]:
    """Load a finished run's policy or else the untrained one, and a task with the test data."""
    spec = _spec(config, device)
    data = data_settings(config, spec.special)
    rewards = _rewards(config, spec, device)
    if data.test:
        rows = spec.read(data.test, "test", data)
        check_rows(rows, config, spec, rewards)
        test = given_test(rows, data)
    else:
        splits = read_splits(config, partial(_read_rows, config, spec), spec.special)
        if export and not export.was_trained_on(splits.fingerprint):
            raise data_changed_error(data)
        test = splits.test
    start, today = (export.path, export.date) if export else (config.init_from, None)
    source, task = _source_and_task(config, spec, Splits([], [], test), rewards, start, today)
    if "teacher" in config.reward.functions:
        _add_teacher(task, device)
    policy = source.policy(device, trains=False)
    policy.memory.overhead += other_models_bytes(config, policy.memory.tuning.is_gpu)
    in_training = export.longest_sequence if export else 0
    fix_rotary_factors(policy.model, max(task.longest_sequence, in_training))
    return policy, task


def untrained(
    config: LanguageConfig, record: dict[str, Any], device: torch.device
) -> LanguagePolicy:
    """Load the model as the run began, without any of its data."""
    has_media = stored_has_media(record, Path(str(config.resume)))
    return ModelSource(config, config.init_from, has_media, start_date(config)).load(device, False)


def load(config: LanguageConfig, export: Path, device: torch.device) -> TrainedChatModel:
    """Load a finished run's model for generation, without any of its data.

    Its user's code is loaded only if that has tools or an environment, and only to generate.
    """
    stored = Export(export)
    source = ModelSource(config, export, today=stored.date)
    spec = custom.SPEC if config.data.is_own_task else spec_for(config, device)
    spec, policy = for_episodes(spec, config), source.policy(device, trains=False)
    lengths = source.prompt_limit, stored.longest_sequence

    def runner_for(config: LanguageConfig) -> Runner[Any]:
        return _runner(policy, spec.toolbox, config, _sampler(config, policy))

    return TrainedChatModel(config, spec, policy, runner_for, *lengths)


def _sampler(
    config: LanguageConfig, policy: LanguagePolicy, task: ChatTask | None = None
) -> Sampler[Any]:
    if config.sampler.runs_policy:
        records = config.execution.cuda_graphs
        return LocalSampler(
            policy.backend, config.sampling, policy.memory, records, policy.compiles
        )
    context = task.longest_prompt + config.sampling.max_new_tokens if task else None
    return VllmSampler(policy, config, context)


def _runner(
    policy: LanguagePolicy, toolbox: Toolbox | None, config: LanguageConfig, sampler: Sampler[Any]
) -> Runner[Any]:
    if not config.environment.has_episodes:
        return Runner(sampler)
    toolbox = toolbox or Toolbox(config.environment, Workers(config))
    if toolbox.agent:
        from lever_grpo.episodes.agents.runner import AgentRunner  # with its server

        return AgentRunner(sampler, config, policy.renderer, toolbox)
    return MultiTurnRunner(sampler, config, policy.renderer, toolbox)


def _spec(config: LanguageConfig, device: torch.device) -> TaskSpec:
    spec = own_spec(config.data.kind) if config.data.is_own_task else spec_for(config, device)
    return for_episodes(spec, config)


def _source_and_task(
    config: LanguageConfig,
    spec: TaskSpec,
    splits: Splits[ChatRow],
    rewards: Rewards,
    start: str | Path | None,
    today: date | None,
) -> tuple[ModelSource, ChatTask]:
    """Build the task over these splits, for the model in `start` or else `model.name`."""
    source = ModelSource(config, start, splits.has_media, today)
    task = ChatTask(config, spec, splits, source.renderer, rewards, source.prompt_limit)
    return source, task


def _rewards(config: LanguageConfig, spec: TaskSpec, device: torch.device) -> Rewards:
    """Load the reward functions, and any reward models onto the device."""
    settings = with_environment_reward(config.reward, spec.toolbox)
    foreign_defaults = {*custom.SPEC.rewards} - {*spec.rewards}
    if config.data.is_own_task and set(settings.functions) == foreign_defaults:
        raise UserError(f"Name the task's rewards: reward.functions=[{','.join(spec.rewards)}].")
    models = {
        source: RewardModel.load(source.removeprefix("hf:"), device, config.model.trust_remote_code)
        for source in config.reward.functions
        if source.startswith("hf:")
    }
    judge = LlmJudge(config.judge, config.cache_dir)
    graders: dict[str, Any] = {"judge": judge, "teacher": TeacherReward(), **models}
    return Rewards(settings, {**spec.rewards, **graders}, spec.workers)


def _add_teacher(task: ChatTask, device: torch.device) -> None:
    """Load the teacher, if the run has one."""
    if task.config.teacher.name:
        task.teacher = load_teacher(task.config, task.renderer, device)
        if "teacher" in task.rewards.functions:
            task.rewards.functions["teacher"].code.value.teacher = task.teacher


def _read_rows(config: LanguageConfig, spec: TaskSpec, data: Data) -> dict[str, list[ChatRow]]:
    """Read the data, or generate sample data, and return the rows of each split that it has."""
    rows = spec.read_splits(data)
    if data.train is None:
        if not (config.data.is_own_task or config.environment.poses_problems):
            console.say("No data.train: using generated sample data.")
        rows = spec.sample_rows(data) | rows
    if set(config.reward.functions) <= set(spec.rewards):
        for row in (row for split in rows.values() for row in split if row.needs_judge):
            raise UserError(f"{row.where}: it has no reference answer, so it needs the LLM judge.")
    return rows
