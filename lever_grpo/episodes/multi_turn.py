"""The runner whose rollouts are episodes, which all take each turn together."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Rollout
from lever_grpo.core.seeds import derive_seed, seeded_globals
from lever_grpo.engine.protocol import Sampler
from lever_grpo.episodes.environment import Environment
from lever_grpo.episodes.examples import PromptExample
from lever_grpo.episodes.ongoing import EpisodeRules, OngoingEpisode
from lever_grpo.episodes.runner import Runner
from lever_grpo.episodes.toolbox import Toolbox
from lever_grpo.errors import UserError
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tool_calls import ToolCallParser
from lever_grpo.rendering.turns import TurnRenderer
from lever_grpo.runtime.recurring_warning import RecurringWarning
from lever_grpo.workers.worker import CallFailure

Result = TypeVar("Result")


class _Start(NamedTuple):
    """What an episode starts from."""

    example: PromptExample
    seed: int  # of its group, whose environments should all pose the same problem
    rollout: int  # its index in the group


class MultiTurnRunner(Runner[PromptExample]):
    """Samples a turn of all episodes at once, and then has their tools answer at once."""

    sampler: Sampler[Any]  # it continues any tokens, and not only an example's
    has_turns = True

    def __init__(
        self, sampler: Sampler[Any], config: LanguageConfig, renderer: Renderer, toolbox: Toolbox
    ) -> None:
        super().__init__(sampler)
        turns = TurnRenderer(renderer)
        self.rules = EpisodeRules(config, turns, ToolCallParser(turns))
        self.toolbox, self.settings = toolbox, config.environment
        self.keeps_state = config.environment.factory is not None
        self._warn_of_failure = RecurringWarning()

    def rollouts(
        self, examples: Sequence[PromptExample], count: int, seeds: Sequence[int] | None
    ) -> list[list[Rollout]]:
        # A greedy episode is seeded by its row, so every evaluation poses the same problem.
        group_seeds = seeds or [derive_seed(example.row.key) for example in examples]
        groups = zip(examples, group_seeds, strict=True)
        starts = [_Start(example, seed, i) for example, seed in groups for i in range(count)]
        lengths = [start.example.length + self.settings.added_prompt_tokens for start in starts]
        rollouts = [
            rollout
            for batch in self.sampler.episode_batches(lengths)
            for rollout in self._play([starts[i] for i in batch], is_greedy=seeds is None)
        ]
        return [rollouts[first : first + count] for first in range(0, len(rollouts), count)]

    def _play(self, starts: Sequence[_Start], is_greedy: bool) -> list[Rollout]:
        """Play a batch of episodes to their ends."""
        instances = [Environment(self.toolbox, start.example.row) for start in starts]
        episodes = {
            OngoingEpisode(self.rules, start.example, instance): start
            for start, instance in zip(starts, instances, strict=True)
        }
        try:
            self._reset(episodes)
            with self.sampler.caching_prefixes():
                for turn in range(self.settings.max_turns):
                    if not (ongoing := [x for x in episodes if not x.has_ended]):
                        break
                    seeds = [derive_seed(*episodes[episode][1:], turn) for episode in ongoing]
                    self._take_turn(ongoing, None if is_greedy else seeds)
            rewards = self._together(lambda episode: episode.environment.reward(), [*episodes])
            for episode, reward in rewards.items():
                episode.reward = reward
        finally:
            self._map(Environment.close, instances)
        return [episode.rollout() for episode in episodes]

    def _reset(self, episodes: dict[OngoingEpisode, _Start]) -> None:
        """Make and reset the environments, and add what they return to the prompts.

        Sync code runs for one at a time, since it may draw from the global random generators.
        """
        if not self.keeps_state:
            return

        def reset(episode: OngoingEpisode) -> Any:
            return episode.environment.reset(*episodes[episode][1:])

        contents = {}
        for episode, start in episodes.items():
            with seeded_globals("reset", start.seed):
                self._guarded(episode, episode.environment.create)
                if not episode.environment.resets_async:
                    contents[episode] = self._guarded(episode, partial(reset, episode))
        contents |= self._together(reset, [x for x in episodes if x not in contents])
        for episode, content in contents.items():
            self._guarded(episode, partial(episode.begin, content))

    def _take_turn(self, episodes: Sequence[OngoingEpisode], seeds: Sequence[int] | None) -> None:
        replies = self.sampler.sample([episode.context for episode in episodes], 1, seeds)
        for episode, [reply] in zip(episodes, replies, strict=True):
            episode.add_reply(reply)
        waiting = [episode for episode in episodes if not episode.has_ended]
        for episode, answers in self._together(OngoingEpisode.respond, waiting).items():
            self._guarded(episode, partial(episode.observe, answers or []))
            episode.has_ended |= episode.failure is not None

    def _together(
        self, work: Callable[[OngoingEpisode], Result], episodes: Sequence[OngoingEpisode]
    ) -> dict[OngoingEpisode, Result | None]:
        """Do some work for all the episodes concurrently, and return each one's result."""
        results = self._map(lambda x: self._guarded(x, partial(work, x)), episodes)
        return dict(zip(episodes, results, strict=True))

    def _map(self, work: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
        if not self.settings.concurrency:
            return list(map(work, items))
        with ThreadPoolExecutor(self.settings.concurrency) as threads:
            return list(threads.map(work, items))

    def _guarded(self, episode: OngoingEpisode, work: Callable[[], Result]) -> Result | None:
        """Do some work, unless the episode's environment has failed, under `reward.on_error`."""
        try:
            return None if episode.failure else work()
        except CallFailure as failure:
            episode.failure = failure
            source, where = episode.environment.type.source, episode.example.row.where
            problem = f"The environment {source} {failure.description}, on {where}."
        if self.rules.config.reward.on_error == "stop":
            raise UserError(f"{problem} reward.on_error=skip leaves such an episode unscored.")
        self._warn_of_failure(f"{problem} Such episodes are left unscored.")
        return None
