"""Turning examples and their rollouts into the columns that reward functions get."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from transformers import TrainerState

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import GroupedRollouts, Rollout
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.media import media_columns
from lever_grpo.data.records import column_key
from lever_grpo.episodes.examples import PromptExample
from lever_grpo.episodes.rewards.batch import RewardBatch, completion_messages
from lever_grpo.rendering.renderer import Renderer


@dataclass(frozen=True)
class RewardBatchBuilder:
    """Lays out the reward functions' arguments as columns, with an entry for each rollout."""

    config: LanguageConfig
    renderer: Renderer
    column_names: Sequence[str]  # of all rows, so that every batch has the same columns
    has_media: bool
    trainer_state: TrainerState

    def build(
        self,
        examples: Sequence[PromptExample],
        rollouts: GroupedRollouts,
        seeds: Sequence[int],
        step: int | None = None,
    ) -> RewardBatch:
        """Return the batch for a group of rollouts of each example, at this step or the present."""
        owners = [i for i, group in enumerate(rollouts) for _ in group]  # each rollout's example
        rows, flat = [examples[i].row for i in owners], list(itertools.chain(*rollouts))
        columns = _row_columns(rows, self.column_names) | {
            "prompts": [row.prompt for row in rows],
            "completions": list(map(self._completion, rows, flat)),
            "completion_ids": [list(rollout.actions) for rollout in flat],
            "in_thought": [self.renderer.ends_in_think_tag(examples[i].tokens) for i in owners],
            "lever_grpo_rows": rows,
            "lever_grpo_examples": [examples[i] for i in owners],
            "lever_grpo_rollouts": flat,
        }
        if episodes := [rollout.episode for rollout in flat if rollout.episode]:
            columns["lever_grpo_episodes"] = episodes
            columns["prompts"] = [episode.prompt for episode in episodes]
            columns["lever_grpo_responses"] = [
                self.renderer.decode_response(x.actions) for x in flat
            ]
            opened = zip(columns["in_thought"], episodes, strict=True)
            columns["in_thought"] = [
                x and "reasoning_content" not in y.messages[-1] for x, y in opened
            ]
        if self.has_media:
            media = [media_columns(example.row.media) for example in examples]
            columns |= {name: [media[i][name] for i in owners] for name in media[0]}
        ends = list(itertools.accumulate(map(len, rollouts), initial=0))
        groups = [slice(*span) for span in itertools.pairwise(ends)]
        locations = [example.row.where for example in examples]
        seeds = seeds or [example.id for example in examples]
        # A worker would have to import transformers for the state's own class.
        state = SimpleNamespace(
            **vars(self.trainer_state) | ({} if step is None else {"global_step": step})
        )
        instances = [episode.environment for episode in episodes if episode.environment]
        return RewardBatch(columns, {"trainer_state": state}, groups, locations, seeds, instances)

    def _completion(self, row: ChatRow, rollout: Rollout) -> Any:
        """Return a rollout in its prompt's form: text, or messages."""
        if rollout.episode:
            return list(rollout.episode.messages)
        text = self.renderer.decode_completion(rollout.actions, self.config.sampling.stop)
        return text if isinstance(row.prompt, str) else completion_messages(text)


def _row_columns(rows: Sequence[ChatRow], names: Sequence[str]) -> dict[str, list[Any]]:
    """Return the rows' named columns, each under its own name and under its normalised one.

    That way a file's `Answer` also reaches a function that takes `answer`.
    """
    normalised = [{column_key(name): value for name, value in row.columns.items()} for row in rows]
    return {
        name: [
            row.columns.get(name, by_key.get(column_key(name)))
            for row, by_key in zip(rows, normalised, strict=True)
        ]
        for name in (*names, *map(column_key, names))
    }
