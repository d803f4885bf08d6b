"""Runners, which make an example's rollouts by calling a sampler."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic

from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.protocol import Sampler
from lever_grpo.policies.protocol import E


class Runner(Generic[E]):
    """The default runner, for which a rollout is one reply to the example's prompt.

    One of several turns overrides `rollouts`, and masks out what the environment writes.
    """

    has_turns = False
    keeps_state = False  # whether rewards need objects that stay on the rank that sampled

    def __init__(self, sampler: Sampler[E]) -> None:
        self.sampler = sampler
        self._started: list[Future[list[list[Rollout]]]] = []

    def rollouts(
        self, examples: Sequence[E], count: int, seeds: Sequence[int] | None
    ) -> list[list[Rollout]]:
        """Return `count` rollouts of each example: sampled from its seed, or else greedy."""
        return self.sampler.sample(examples, count, seeds)

    def start_rollouts(
        self, examples: Sequence[E], count: int, seeds: Sequence[int]
    ) -> Future[list[list[Rollout]]]:
        """Begin `rollouts` in another thread. Nothing else may use the sampler until `finish`."""
        thread = ThreadPoolExecutor(1)
        self._started = [thread.submit(self.rollouts, examples, count, seeds)]
        thread.shutdown(wait=False)
        return self._started[0]

    def finish(self) -> None:
        """Wait until any rollouts that were started have been made, or have failed."""
        wait(self._started)

    def greedy(self, examples: Sequence[E]) -> list[Rollout]:
        """Return each example's rollout when the likeliest action is always taken."""
        return [rollout for [rollout] in self.rollouts(examples, 1, None)]
