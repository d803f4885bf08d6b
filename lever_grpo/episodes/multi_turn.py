"""Runners whose rollouts are episodes: the policy replies, its tools answer, and so on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Rollout
from lever_grpo.core.seeds import derive_seed
from lever_grpo.engine.protocol import Request, Sampler
from lever_grpo.episodes.environment import Environment
from lever_grpo.episodes.examples import PromptExample
from lever_grpo.episodes.loop import next_wave, result_of
from lever_grpo.episodes.ongoing import EpisodeRules, OngoingEpisode
from lever_grpo.episodes.runner import Runner, StartedGroup
from lever_grpo.episodes.toolbox import Toolbox
from lever_grpo.errors import UserError
from lever_grpo.rendering.context import Context
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tool_calls import ToolCallParser
from lever_grpo.rendering.turns import TurnRenderer
from lever_grpo.runtime.recurring_warning import RecurringWarning
from lever_grpo.workers.calls import CallFailure, Home, InstanceLost

GroupRequest = Request[PromptExample]


class EpisodeRunner(Runner[PromptExample], ABC):
    """Plays each episode as a coroutine of its own."""

    sampler: Sampler[Any]  # it continues any tokens, and not only an example's
    has_turns = True

    def __init__(
        self, sampler: Sampler[Any], config: LanguageConfig, renderer: Renderer, toolbox: Toolbox
    ) -> None:
        super().__init__(sampler, needs_main_thread=toolbox.runs_inline)
        turns = TurnRenderer(renderer)
        self.rules = EpisodeRules(config, turns, ToolCallParser(turns))
        self.toolbox = toolbox
        self._warn_of_failure = RecurringWarning()

    def start(self, request: GroupRequest) -> StartedGroup:
        return self.loop.start(self._group(request))

    async def _group(self, request: GroupRequest) -> list[Rollout]:
        # A greedy episode is seeded by its row, so every evaluation poses the same problem.
        seed = derive_seed(request.prompt.row.key) if request.seed is None else request.seed
        shared = Home() if self.toolbox.workers.keeps_groups_together else None
        coroutines = (
            self._episode(request, seed, i, shared or Home()) for i in range(request.count)
        )
        episodes = list(map(self.loop.start, coroutines))
        try:
            return [await result_of(episode) for episode in episodes]
        finally:
            for episode in episodes:
                episode.cancel()

    @abstractmethod
    async def _episode(self, request: GroupRequest, seed: int, index: int, home: Home) -> Rollout:
        """Play the episode with this index in its group, whose problem follows from `seed`."""

    async def _sample(
        self,
        group: GroupRequest,
        turn: tuple[int, int],
        context: Context,
        stop: tuple[str, ...] = (),
    ) -> Rollout:
        """Ask the sampler for a turn, which is named by its episode's index and its own."""
        seed = None if group.seed is None else derive_seed(group.seed, *turn)
        request: Request[Any] = replace(group, count=1, seed=seed, is_turn=True, stop=stop)
        [reply] = await result_of(self.sampler.submit(replace(request, prompt=context)))
        return reply

    def _note_failure(self, subject: str, example: PromptExample, failure: CallFailure) -> None:
        """Warn of an episode whose code has failed, or stop, by `reward.on_error`."""
        problem = f"{subject} {failure.description}, on {example.where}."
        if self.rules.config.reward.on_error == "stop" and not isinstance(failure, InstanceLost):
            advice = "reward.on_error=skip leaves such an episode unscored."
            raise UserError(f"{problem} {advice}{failure.trace}") from failure.__cause__
        self._warn_of_failure(f"{problem} Such episodes are left unscored.")


class MultiTurnRunner(EpisodeRunner):
    """Plays episodes in which tools and an environment answer the policy."""

    _has_played = False

    def greedy(self, examples: Sequence[PromptExample]) -> list[Rollout]:
        # An environment is given its worker by how long calls take, which one episode has to show.
        alone = int(self.toolbox.has_environments_in_workers and not self._has_played)
        return super().greedy(examples[:alone]) + super().greedy(examples[alone:])

    async def _episode(self, request: GroupRequest, seed: int, index: int, home: Home) -> Rollout:
        self._has_played = True
        environment = Environment(self.toolbox, request.prompt.row, seed, index, home)
        episode = OngoingEpisode(self.rules, request.prompt, environment)

        async def take_turn() -> None:
            await next_wave()
            episode.add_reply(await self._sample(request, (index, episode.turns), episode.context))

        try:
            try:
                episode.begin(await environment.reset())
                while not episode.has_ended:
                    await take_turn()
                    if not episode.has_ended:
                        episode.observe(await episode.respond())
                episode.reward = await environment.reward()
            except CallFailure as failure:
                episode.failure = failure
                subject = f"The environment {environment.type.source}"
                self._note_failure(subject, request.prompt, failure)
            if not episode.turns:  # its rollout still needs an action
                await take_turn()
            await result_of(environment.close(), is_call=True)
        finally:
            environment.close().result()
        return episode.rollout()
