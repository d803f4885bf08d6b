"""Runners, which make an example's rollouts by asking a sampler."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Generic

from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.protocol import Request, Sampler
from lever_grpo.episodes.loop import EpisodeLoop, result_of
from lever_grpo.policies.protocol import E

StartedGroup = Future[list[Rollout]]
OnGroup = Callable[[E, list[Rollout], int], None]  # gets a group as soon as it ends, with its seed


class Runner(Generic[E]):
    """The default runner, for which a rollout is one reply to the example's prompt.

    One of several turns overrides `start`, and masks out what the environment writes.
    """

    has_turns = False

    def __init__(self, sampler: Sampler[E], needs_main_thread: bool = False) -> None:
        self.sampler = sampler
        self.loop = EpisodeLoop(sampler, needs_main_thread)
        self._ahead: list[StartedGroup] = []

    def start(self, request: Request[E]) -> StartedGroup:
        """Begin a group of rollouts of the example that is this request's prompt."""
        return self.sampler.submit(request)

    def rollouts(
        self,
        examples: Sequence[E],
        count: int,
        seeds: Sequence[int] | None,
        temperature: float | None = None,
        on_group: OnGroup[E] | None = None,
    ) -> list[list[Rollout]]:
        """Return `count` rollouts of each example: sampled from its seed, or else greedy."""
        requests = self._requests(examples, count, seeds, temperature)
        # An environment may hold much, so no more of them are made than can take a turn together.
        size = max(self.sampler.max_rows // count if self.has_turns else len(requests), 1)
        batches = (requests[first : first + size] for first in range(0, len(requests), size))
        started = ([self._start(request, on_group) for request in batch] for batch in batches)
        return [group for batch in started for group in self.loop.wait(batch)]

    def greedy(self, examples: Sequence[E]) -> list[Rollout]:
        """Return each example's rollout when the likeliest action is always taken."""
        return [rollout for [rollout] in self.rollouts(examples, 1, None)]

    def start_ahead(
        self,
        examples: Sequence[E],
        count: int,
        seeds: Sequence[int],
        due: int,
        on_group: OnGroup[E] | None = None,
    ) -> list[StartedGroup]:
        """Begin the groups of a later step. Those with the lowest `due`, from 1 on, go first."""
        started = [
            self._start(x, on_group) for x in self._requests(examples, count, seeds, due=due)
        ]
        self._ahead = [group for group in self._ahead if not group.done()] + started
        return started

    def cancel_ahead(self) -> None:
        """Give up the groups that were begun ahead and have not ended."""
        self.loop.pause()
        for group in self._ahead:
            group.cancel()
        self._ahead = []
        self.sampler.rest()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the sampler running within the block, and leave no episode unclosed after it."""
        with self.sampler.running():
            try:
                yield
            finally:
                self.close()

    def close(self) -> None:
        """Leave nothing under way."""
        self.cancel_ahead()

    def _start(self, request: Request[E], on_group: OnGroup[E] | None) -> StartedGroup:
        async def announced(notify: OnGroup[E]) -> list[Rollout]:
            rollouts = await result_of(group)
            notify(request.prompt, rollouts, request.seed or 0)
            return rollouts

        group = self.start(request)
        return self.loop.start(announced(on_group)) if on_group else group

    def _requests(
        self,
        examples: Sequence[E],
        count: int,
        seeds: Sequence[int] | None,
        temperature: float | None = None,
        due: int = 0,
    ) -> list[Request[E]]:
        temperature = temperature or self.sampler.temperature
        each_seed: Sequence[int | None] = [None] * len(examples) if seeds is None else seeds
        pairs = zip(examples, each_seed, strict=True)
        return [Request(x, count, seed, temperature, name=x.where, due=due) for x, seed in pairs]
