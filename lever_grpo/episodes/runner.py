"""Runners, which make an example's rollouts by asking a sampler."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Generic

from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.protocol import Request, Sampler
from lever_grpo.episodes.loop import EpisodeLoop
from lever_grpo.policies.protocol import E

StartedGroup = Future[list[Rollout]]


class Runner(Generic[E]):
    """The default runner, for which a rollout is one reply to the example's prompt.

    One of several turns overrides `start`, and masks out what the environment writes.
    """

    has_turns = False
    keeps_state = False  # whether rewards need objects that stay on the rank that sampled

    def __init__(self, sampler: Sampler[E], threads: int = 0) -> None:
        self.sampler = sampler
        self.loop = EpisodeLoop(sampler, threads)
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
    ) -> list[list[Rollout]]:
        """Return `count` rollouts of each example: sampled from its seed, or else greedy."""
        requests = self._requests(examples, count, seeds, temperature)
        # An environment may hold much, so no more of them are made than can take a turn together.
        size = max(self.sampler.max_rows // count if self.has_turns else len(requests), 1)
        batches = (requests[first : first + size] for first in range(0, len(requests), size))
        return [group for batch in batches for group in self.loop.wait([*map(self.start, batch)])]

    def greedy(self, examples: Sequence[E]) -> list[Rollout]:
        """Return each example's rollout when the likeliest action is always taken."""
        return [rollout for [rollout] in self.rollouts(examples, 1, None)]

    def start_ahead(
        self, examples: Sequence[E], count: int, seeds: Sequence[int], due: int
    ) -> list[StartedGroup]:
        """Begin the groups of a later step. Those with the lowest `due`, from 1 on, go first."""
        started = [self.start(x) for x in self._requests(examples, count, seeds, due=due)]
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
                self.cancel_ahead()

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
