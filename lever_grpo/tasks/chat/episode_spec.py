"""Adapting a chat task to episodes: its rows, its sample data and its rewards."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lever_grpo.config.functions import signature_of
from lever_grpo.config.language import Functions, LanguageConfig
from lever_grpo.core.rollouts import Rollout
from lever_grpo.data.chat.conversations import ChatRow, user_turn
from lever_grpo.data.chat.tools import tool_names
from lever_grpo.episodes.toolbox import Toolbox
from lever_grpo.tasks import custom
from lever_grpo.tasks.chat.spec import TaskSpec
from lever_grpo.workers.placement import Workers

REWARD = "environment"  # the name of the term that `get_reward` or an agent gives
_EMPTY_ROWS = 1000  # in a split whose size is not set


def for_episodes(spec: TaskSpec, config: LanguageConfig) -> TaskSpec:
    """Return the spec with its workers, and with rows that start episodes if the run has such."""
    built_in = (name for name in config.reward.functions if name in spec.rewards)
    reading = [x for x in built_in if "environments" in signature_of(spec.rewards[x]).parameters]
    spec = replace(spec, workers=(workers := Workers(config, reading)))
    if not config.environment.has_episodes:
        return spec
    toolbox = Toolbox(config.environment, workers)
    spec = replace(spec, toolbox=toolbox, prepare=partial(_starting_episode, toolbox))
    if not config.environment.poses_problems:
        return spec
    if config.data.kind == "custom":
        spec = replace(spec, sample_data=partial(_empty_rows, config))
    # A baseline writes an answer without playing, so no environment could judge it.
    return replace(spec, rewards={**spec.rewards, REWARD: _environment_reward}, baselines={})


def with_environment_reward(settings: Functions, toolbox: Toolbox | None) -> Functions:
    """Add the environment's reward with a weight of 1, or put it in the default rewards' place."""
    if not (toolbox and toolbox.has_reward) or REWARD in settings.functions:
        return settings
    if settings.functions == [*custom.SPEC.rewards] and settings.weights is None:
        return settings.model_copy(update={"functions": [REWARD]})
    weights = settings.weights and [*settings.weights, 1.0]
    return settings.model_copy(
        update={"functions": [*settings.functions, REWARD], "weights": weights}
    )


def _environment_reward(lever_grpo_rollouts: Sequence[Rollout]) -> list[float | None]:
    return [x.episode.reward if x.episode else None for x in lever_grpo_rollouts]


def _starting_episode(toolbox: Toolbox, row: ChatRow) -> ChatRow:
    """Return the row with its tools, and with a prompt that ends where an episode starts."""
    environment = toolbox.factory_of(row)
    missing = set(tool_names(row.tools)) - set(tool_names(environment.tools))
    if missing and not toolbox.agent:
        raise ValueError(f"its tools column has {min(missing)}, which is no tool of the run's")
    if row.dialogue and row.dialogue.first_target < len(row.messages):
        # The rest of a whole conversation is what the policy and the environment are to write.
        asked = [i for i, message in enumerate(row.messages) if message["role"] == "user"]
        row = row.up_to(asked[0 if "on_reply" in environment.hooks else -1] + 1)
    if row.messages[-1]["role"] == "assistant":
        raise ValueError("an episode's prompt can't end with the assistant's message")
    setup = (
        json.dumps(row.columns, sort_keys=True, default=str)
        if toolbox.settings.poses_problems
        else ""
    )
    return replace(row, prompt=row.messages, tools=row.tools or environment.tools, setup=setup)


def _empty_rows(config: LanguageConfig, seed: int) -> dict[str, list[dict[str, Any]]]:
    """Return rows for an environment that poses its own problems. Each stands for another seed."""
    data = config.data
    sizes = {"train": data.max_train, "val": data.max_val, "test": data.test_limit(False)}
    return {
        split: [
            {"prompt": user_turn(""), "episode": f"{seed} {split} {number}"}
            for number in range(size or _EMPTY_ROWS)
        ]
        for split, size in sizes.items()
    }
