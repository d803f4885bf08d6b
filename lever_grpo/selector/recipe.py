"""The recipe that puts a selector together with its data, its reader and its reward."""

from pathlib import Path
from typing import Any

import torch

from lever_grpo.config.functions import bind
from lever_grpo.config.selector import SelectorConfig
from lever_grpo.core.seeds import SeededGlobals
from lever_grpo.data.splits import Splits
from lever_grpo.diagnostics.doctor import PolicyChecks
from lever_grpo.episodes.runner import Runner
from lever_grpo.errors import UserError
from lever_grpo.runs.context import RunContext
from lever_grpo.runs.export import Export
from lever_grpo.selector import export as files
from lever_grpo.selector.bank import Bank, Query, bank_from_embeddings, bank_from_rows
from lever_grpo.selector.data.tensors import read_matrix
from lever_grpo.selector.encoder import TextEncoder
from lever_grpo.selector.image_encoder import PairEncoder
from lever_grpo.selector.policy import SelectorPolicy
from lever_grpo.selector.reader_task import ReaderTask
from lever_grpo.selector.rewards import REWARDS, Reward
from lever_grpo.selector.sampler import SelectorSampler
from lever_grpo.selector.sources import RowSources
from lever_grpo.selector.stored_task import StoredTask
from lever_grpo.selector.trained import TrainedSelector
from lever_grpo.tasks.protocol import Task
from lever_grpo.training.module import StageModule
from lever_grpo.training.supervised import SupervisedModule

CHECKS = PolicyChecks()


def build(config: SelectorConfig, device: torch.device) -> tuple[SelectorPolicy, Task[Query]]:
    """Build the selector to train, and its task: from labelled rows, or from stored embeddings."""
    start = Export(config.init_from).path if config.init_from else None
    task = _stored_task(config) if config.data.embeddings else reader_task(config, device)
    return _make_policy(config, task.bank, start).to(device), task


def calibrate(policy: SelectorPolicy, task: Task[Query]) -> None:
    """Do nothing, since a selector's batches follow from its settings alone."""


def make_runner(config: SelectorConfig, policy: SelectorPolicy, task: Task[Query]) -> Runner[Query]:
    """Build the one-turn runner, in which the selector makes all of its picks."""
    return Runner(SelectorSampler(policy, config.sampling.temperature, config.selector.shots))


def supervised_stage(config: SelectorConfig, context: RunContext) -> StageModule | None:
    """Build the RCE stage, unless it has no epochs."""
    return SupervisedModule(context, config.rce, context.temperature) if config.rce.epochs else None


def reader_task(config: SelectorConfig, device: torch.device) -> ReaderTask:
    """Read and embed the labelled rows, and build the task in which a reader scores selections."""
    sources = RowSources(config, _bind_reward(config), device)
    splits = sources.splits()
    reader, encoder = sources.reader(splits.train), _make_encoder(config, device)
    bank = bank_from_rows(splits.train, encoder)
    return ReaderTask(config, splits, bank, encoder, reader, sources.reward)


def reopen(
    config: SelectorConfig, export: Export | None, device: torch.device
) -> tuple[SelectorPolicy, Task[Query]]:
    """Load a finished run's selector, and a task that holds its test data."""
    if export is None:
        return build(config, device)
    bank = files.read_bank(export.path, has_text=not config.data.embeddings)
    policy = _make_policy(config, bank, export.path).to(device)
    if bank.rows is None:
        task = StoredTask(config, bank, _bind_reward(config))
        if not export.was_trained_on(task.fingerprint):
            raise UserError(f"{config.data.rollouts} no longer gives the run's held-out queries.")
        return policy, task
    sources = RowSources(config, _bind_reward(config), device)
    test = sources.test_rows(bank.rows)
    reader, encoder = sources.reader(bank.rows), _make_encoder(config, device)
    return policy, ReaderTask(config, Splits([], [], test), bank, encoder, reader, sources.reward)


def untrained(
    config: SelectorConfig, record: dict[str, Any], device: torch.device
) -> SelectorPolicy:
    """Build a selector over the run's bank, which needs its data to be as it was."""
    policy, task = build(config, device)
    if task.fingerprint != record["data_fingerprint"]:
        raise UserError("A selector's export holds its bank, and the run's data has changed since.")
    return policy


def load(config: SelectorConfig, export: Path, device: torch.device) -> TrainedSelector:
    """Load a finished run's selector and its bank for use, without a reader."""
    bank = files.read_bank(export, has_text=not config.data.embeddings)
    policy = _make_policy(config, bank, export).to(device)
    return TrainedSelector(config, policy, _make_encoder(config, device))


def _stored_task(config: SelectorConfig) -> StoredTask:
    """Build the task whose embeddings and rewarded selections all come from files."""
    reward, embeddings = _bind_reward(config), read_matrix(Path(str(config.data.embeddings)))
    with SeededGlobals(config.seed):
        return StoredTask(config, bank_from_embeddings(embeddings), reward)


def _make_policy(config: SelectorConfig, bank: Bank, export: Path | None) -> SelectorPolicy:
    """Build a selector with seeded weights, or with those of an export."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        policy = SelectorPolicy(bank, config.selector)
    if export is not None:
        try:
            policy.network.load_state_dict(files.read_weights(export))
        except RuntimeError:
            raise UserError(
                f"The weights in {export} don't fit: selector.width, selector.layers and the size "
                "of the embeddings must be as they were in that run."
            ) from None
    return policy.eval()


def _make_encoder(config: SelectorConfig, device: torch.device) -> TextEncoder:
    if images := config.image_encoder.name:
        return PairEncoder(config.selector.encoder, images, config.cache_dir, device)
    return TextEncoder(config.selector.encoder, config.cache_dir, device)


def _bind_reward(config: SelectorConfig) -> Reward:
    return bind("reward", config.reward.name, REWARDS, config.reward.arguments())
