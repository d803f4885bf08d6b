"""The runner whose rollouts are episodes: the policy replies, its tools answer, and so on."""

from dataclasses import replace
from functools import partial
from typing import Any

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Rollout
from lever_grpo.core.seeds import derive_seed, seeded_globals
from lever_grpo.engine.protocol import Request, Sampler
from lever_grpo.episodes.environment import Environment
from lever_grpo.episodes.examples import PromptExample
from lever_grpo.episodes.loop import result_of
from lever_grpo.episodes.ongoing import EpisodeRules, OngoingEpisode
from lever_grpo.episodes.runner import Runner, StartedGroup
from lever_grpo.episodes.toolbox import Toolbox
from lever_grpo.errors import UserError
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tool_calls import ToolCallParser
from lever_grpo.rendering.turns import TurnRenderer
from lever_grpo.runtime.recurring_warning import RecurringWarning
from lever_grpo.workers.worker import CallFailure


class MultiTurnRunner(Runner[PromptExample]):
    """Plays each episode as a coroutine of its own."""

    sampler: Sampler[Any]  # it continues any tokens, and not only an example's
    has_turns = True

    def __init__(
        self, sampler: Sampler[Any], config: LanguageConfig, renderer: Renderer, toolbox: Toolbox
    ) -> None:
        super().__init__(sampler, threads=config.environment.concurrency)
        turns = TurnRenderer(renderer)
        self.rules = EpisodeRules(config, turns, ToolCallParser(turns))
        self.toolbox = toolbox
        self.keeps_state = config.environment.factory is not None
        self._warn_of_failure = RecurringWarning()

    def start(self, request: Request[PromptExample]) -> StartedGroup:
        return self.loop.start(self._group(request))

    async def _group(self, request: Request[PromptExample]) -> list[Rollout]:
        episodes = [self.loop.start(self._episode(request, i)) for i in range(request.count)]
        try:
            return [await result_of(episode) for episode in episodes]
        finally:
            for episode in episodes:
                episode.cancel()

    async def _episode(self, request: Request[PromptExample], index: int) -> Rollout:
        """Play the episode with this index in its group."""
        example = request.prompt
        # A greedy episode is seeded by its row, so every evaluation poses the same problem.
        seed = derive_seed(example.row.key) if request.seed is None else request.seed
        environment = Environment(self.toolbox, example.row)
        episode = OngoingEpisode(self.rules, example, environment)
        try:
            try:
                await self._reset(episode, seed, index)
                while not episode.has_ended:
                    episode.add_reply(await self._reply(episode, request, index))
                    if not episode.has_ended:
                        episode.observe(await self.loop.call(episode.respond))
                if environment.type.has_reward:
                    episode.reward = await self.loop.call(environment.reward)
            except CallFailure as failure:
                self._note_failure(episode, failure)
            if not episode.turns:  # its rollout still needs an action
                episode.add_reply(await self._reply(episode, request, index))
            if environment.type.closes:
                await self.loop.call(environment.close)
        finally:
            environment.close()
        return episode.rollout()

    async def _reset(self, episode: OngoingEpisode, seed: int, index: int) -> None:
        """Make and reset any environment, and add what it returns to the prompt.

        Sync code runs while no other episode's begins, since it may draw from the global random
        generators, and a group's environments should all pose the same problem.
        """
        if not self.keeps_state:
            return
        environment = episode.environment
        reset = partial(environment.reset, seed, index)
        with seeded_globals("reset", seed):
            environment.create()
            messages = [] if environment.resets_async else reset()
        if environment.resets_async:
            messages = await self.loop.call(reset)
        episode.begin(messages)

    async def _reply(
        self, episode: OngoingEpisode, group: Request[PromptExample], index: int
    ) -> Rollout:
        """Ask the sampler for the episode's next turn."""
        seed = None if group.seed is None else derive_seed(group.seed, index, episode.turns)
        request: Request[Any] = replace(group, count=1, seed=seed, is_turn=True)
        [reply] = await result_of(self.sampler.submit(replace(request, prompt=episode.context)))
        return reply

    def _note_failure(self, episode: OngoingEpisode, failure: CallFailure) -> None:
        """Leave an episode whose environment has failed unscored, or stop, by `reward.on_error`."""
        episode.failure = failure
        source, where = episode.environment.type.source, episode.example.where
        problem = f"The environment {source} {failure.description}, on {where}."
        if self.rules.config.reward.on_error == "stop":
            raise UserError(f"{problem} reward.on_error=skip leaves such an episode unscored.")
        self._warn_of_failure(f"{problem} Such episodes are left unscored.")
