"""The recipe that puts a language model together with its data and its reward functions."""

from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.data.collector import collector_paused
from lever_grpo.data.conversations import ChatRow
from lever_grpo.data.splits import Splits, data_changed_error, make_splits, subset
from lever_grpo.diagnostics.checks import episodes
from lever_grpo.diagnostics.checks.boundary import boundary_leak
from lever_grpo.diagnostics.checks.template import template_mismatch
from lever_grpo.diagnostics.doctor import PolicyChecks
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.models.fingerprint import WEIGHTS, fingerprint
from lever_grpo.policies.language.loading import load_model, locate
from lever_grpo.policies.language.memory_plan import device_memory
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.policies.language.rope import fix_rotary_factors
from lever_grpo.policies.language.source import has_processor, is_vlm, load_renderer
from lever_grpo.runs.context import RunContext
from lever_grpo.runs.export import Export
from lever_grpo.runs.folder import start_date
from lever_grpo.runtime import allocator, console, ranks
from lever_grpo.samplers.local import LocalSampler
from lever_grpo.samplers.protocol import Sampler
from lever_grpo.samplers.vllm.sampler import VllmSampler
from lever_grpo.stages.module import StageModule
from lever_grpo.stages.supervised import SupervisedModule
from lever_grpo.tasks import custom
from lever_grpo.tasks.chat.judge import LlmJudge
from lever_grpo.tasks.chat.reward_model import RewardModel
from lever_grpo.tasks.chat.rewards import Rewards
from lever_grpo.tasks.chat.spec import TaskSpec, spec_for
from lever_grpo.tasks.chat.task import ChatTask
from lever_grpo.tasks.chat.trained import TrainedChatModel
from lever_grpo.tasks.environment import Environment
from lever_grpo.tasks.episodes.environment import EpisodeEnvironment
from lever_grpo.tasks.episodes.spec import for_episodes, with_environment_reward
from lever_grpo.tasks.episodes.toolbox import Toolbox
from lever_grpo.tasks.own import own_spec

CHECKS = PolicyChecks(
    preflight=[template_mismatch, episodes.tools_ignored],
    rollout_checks=[episodes.observation_in_loss, boundary_leak],
    window_checks=[episodes.tool_failures, episodes.unparsed_calls],
)


def build(config: LanguageConfig, device: torch.device) -> tuple[LanguagePolicy, ChatTask]:
    """Load the language policy to train, and its task.

    The weights load last, once the rows and the reward functions are known to be sound.
    """
    with collector_paused():
        source, task = load_task(config, device)
        return source.load(device, is_sharded=config.trainer.shards_weights), task


def calibrate(policy: LanguagePolicy, task: ChatTask) -> None:
    """Fit the policy to its device and to the task's lengths, once it is where it will train."""
    policy.calibrate()
    policy.memory.check(task.longest_prompt)
    if policy.memory.is_tight_for_heap(task.longest_prompt):
        allocator.return_freed_tensors()
    fix_rotary_factors(policy.model, task.longest_sequence)


def load_task(config: LanguageConfig, device: torch.device) -> tuple["ModelSource", ChatTask]:
    """Load the task to train on, and all of the model but its weights."""
    today = ranks.on_rank_zero(lambda: start_date(config))
    spec = _spec(config, device)
    splits = _read_splits(config, spec)
    rewards = _rewards(config, spec, device)
    return _source_and_task(config, spec, splits, rewards, config.init_from, today)


def make_environment(
    config: LanguageConfig, policy: LanguagePolicy, task: ChatTask | None = None
) -> Environment[Any]:
    """Build the environment with its sampler, for a task's prompts or else for any."""
    toolbox = task.spec.toolbox if task else None
    return _environment(policy, toolbox, config, _sampler(config, policy, task))


def supervised_stage(config: LanguageConfig, context: RunContext) -> StageModule | None:
    """Build the SFT stage, if any. Its targets were not sampled, so its temperature is 1."""
    return SupervisedModule(context, config.sft, 1.0) if config.sft.max_steps else None


def reopen(
    config: LanguageConfig, export: Export | None, device: torch.device
) -> tuple[LanguagePolicy, ChatTask]:
    """Load a finished run's policy or else the untrained one, and a task with the test data."""
    spec, data = _spec(config, device), config.data
    if data.test:
        test = subset(spec.read(data.test, "test", data), "test", data.max_test, data.seed)
    else:
        splits = _read_splits(config, spec)
        if export and splits.fingerprint != export.fingerprint:
            raise data_changed_error(data)
        test = splits.test
    start, today = (export.path, export.date) if export else (config.init_from, None)
    rewards = _rewards(config, spec, device)
    source, task = _source_and_task(config, spec, Splits([], [], test), rewards, start, today)
    policy = source.policy(device, trains=False)
    fix_rotary_factors(policy.model, task.longest_sequence)
    return policy, task


def untrained(
    config: LanguageConfig, record: dict[str, Any], device: torch.device
) -> LanguagePolicy:
    """Load the model as the run began, without any of its data."""
    # A record from before `has_media` existed belongs to a run that ended with an export.
    has_media = record.get("has_media", has_processor(Path(str(config.resume), "export")))
    return ModelSource(config, config.init_from, has_media, start_date(config)).load(device, False)


def load(config: LanguageConfig, export: Path, device: torch.device) -> TrainedChatModel:
    """Load a finished run's model for generation, without any of its data.

    Its user's code is loaded only if that has tools or an environment, and only to generate.
    """
    source = ModelSource(config, export, today=Export(export).date)
    spec = custom.SPEC if config.data.is_own_task else spec_for(config, device)
    spec, policy = for_episodes(spec, config), source.policy(device, trains=False)
    sampler, environment_for = _sampler(config, policy), partial(_environment, policy, spec.toolbox)
    return TrainedChatModel(config, spec, policy, sampler, environment_for, source.prompt_limit)


def _sampler(
    config: LanguageConfig, policy: LanguagePolicy, task: ChatTask | None = None
) -> Sampler[Any]:
    if config.sampler.name == "local":
        return LocalSampler(policy, config.sampling)
    context = task.longest_prompt + config.sampling.max_new_tokens if task else None
    return VllmSampler(policy, config, context)


def _environment(
    policy: LanguagePolicy, toolbox: Toolbox | None, config: LanguageConfig, sampler: Sampler[Any]
) -> Environment[Any]:
    if not config.environment.has_episodes:
        return Environment(sampler)
    toolbox = toolbox or Toolbox(config.environment)
    return EpisodeEnvironment(sampler, config, policy.renderer, toolbox)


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
) -> tuple["ModelSource", ChatTask]:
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
    return Rewards(settings, {**spec.rewards, "judge": judge, **models})


def _read_splits(config: LanguageConfig, spec: TaskSpec) -> Splits[ChatRow]:
    """Read the data, or generate sample data, and divide it into the three splits."""
    data, rows = config.data, spec.read_splits(config.data)
    if data.train is None:
        if not (data.is_own_task or config.environment.factory):
            console.say("No data.train: using generated sample data.")
        rows = spec.sample_rows(data) | rows
    if set(config.reward.functions) <= set(spec.rewards):
        for row in (row for split in rows.values() for row in split if row.needs_judge):
            raise UserError(f"{row.where}: it has no reference answer, so it needs the LLM judge.")
    return make_splits(rows["train"], rows.get("val"), rows.get("test"), data)


class ModelSource:
    """A model's tokenizer and limits, which are quick to load. `policy` loads its weights."""

    def __init__(
        self,
        config: LanguageConfig,
        start: str | Path | None,
        has_media: bool = False,
        today: date | None = None,
    ) -> None:
        self.config = config
        self.base, self.adapter = locate(config, start)
        trust = config.model.trust_remote_code
        self.hf_config = hf_config = pretrained.load(
            "AutoConfig", self.base, trust_remote_code=trust
        )
        folder = self.adapter or self.base
        has_media = has_media or config.environment.images
        self.is_vlm = is_vlm(hf_config, has_media or (start is not None and has_processor(folder)))
        if not self.is_vlm:
            _refuse_vision_settings(config)
        tokenizer_file = Path(folder, "tokenizer_config.json")
        is_complete = has_processor(folder) if self.is_vlm else tokenizer_file.is_file()
        files = str(folder) if is_complete else self.base
        media = config.media if self.is_vlm else None
        self.renderer = load_renderer(self.base, files, hf_config, config.chat, media, trust, today)
        context = getattr(hf_config.get_text_config(), "max_position_embeddings", None) or 10**6
        added = config.environment.added_prompt_tokens
        if (room := context - config.sampling.max_new_tokens - added) < 1:
            also = " with environment.max_observation_tokens" * bool(added)
            raise UserError(
                f"sampling.max_new_tokens{also} leaves no room in a context of {context}."
            )
        self.prompt_limit: int = min(config.chat.max_prompt_tokens or room, room)

    def policy(self, device: torch.device, trains: bool = True) -> LanguagePolicy:
        """Load the weights onto the device, and wrap them in a policy that is ready to run."""
        policy = self.load(device, trains)
        policy.calibrate()
        return policy

    def load(
        self, device: torch.device, trains: bool = True, is_sharded: bool = False
    ) -> LanguagePolicy:
        """Load a policy that has yet to be calibrated. One to be sharded stays on the host."""
        if device.type == "cuda":  # so that execution.memory_gb is a limit, and not only a plan
            share = (
                device_memory(self.config, device)
                / torch.cuda.get_device_properties(device).total_memory
            )
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device.index)
        dtype = pretrained.choose_dtype(self.config.model.dtype, device)
        model = load_model(
            self.config, self.base, self.adapter, dtype, self.is_vlm, None if is_sharded else device
        )
        self._warn_of_other_base()
        return LanguagePolicy(model, self.renderer, self.config, dtype, trains)

    def _warn_of_other_base(self) -> None:
        """Warn if an exported adapter's base model now has other weights than it was trained on."""
        if self.adapter is None or not (self.adapter / "lever_grpo.yaml").is_file():
            return
        trained_on = Export(self.adapter).models.get("model.name", {}).get(WEIGHTS)
        if trained_on and fingerprint(self.base).get(WEIGHTS, trained_on) != trained_on:
            console.warn(
                f"The adapter in {self.adapter} was trained on other weights than {self.base} "
                "holds now, so this is not the model that its run ended with."
            )


def _refuse_vision_settings(config: LanguageConfig) -> None:
    """Raise a `UserError` for a setting that only a vision-language model can use."""
    changed = {
        "tune_mm_llm=false": not config.tune_mm_llm,
        "tune_mm_vision=true": config.tune_mm_vision,
        "environment.images=true": config.environment.images,
        "media.size": config.media.size is not None,
    }
    for setting in filter(changed.get, changed):
        raise UserError(
            f"{setting} is for vision-language models, and {config.model.name} reads text."
        )
