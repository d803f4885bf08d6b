"""The interface between sampling and training: a request goes in, and its rollouts come out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from lever_grpo.core.rollouts import GroupedRollouts, Rollout
from lever_grpo.runtime import ranks

P = TypeVar("P")
NamedWeights = Iterable[tuple[str, Tensor]]  # each whole, and gathered only when it is reached
Reply = Future[list[Rollout]]  # the sampled rollouts, and then the scored ones

_PROBED_ACTIONS = 8


@dataclass(frozen=True)
class Request(Generic[P]):
    """A prompt, of which `count` rollouts are to be sampled, and those in `to_score` scored."""

    prompt: P
    count: int = 1
    seed: int | None = None  # None takes the likeliest action at every turn
    temperature: float = 1.0
    to_score: Sequence[tuple[int, ...]] = ()  # actions, which are scored at temperature 1
    stop: tuple[str, ...] = ()  # strings that end a rollout, beside those of the settings
    name: str = "a prompt"  # for messages
    due: int = 0  # 0 if it is wanted now. Requests that are sampled ahead are served by this number
    is_turn: bool = False  # of an episode, whose next prompt will begin with this one and its reply


@dataclass
class Throughput:
    """The work that an engine has done in some time."""

    tokens: int = 0
    seconds: float = 0.0
    decode_steps: int = 0  # stays 0 where a server makes them


class Sampler(ABC, Generic[P]):
    """Answers requests without gradient, and reports each action's log-prob and weights version."""

    temperature: float  # training computes its log-probs at this temperature too
    weights_version: int | None = 0  # of the weights that it samples with; None before it has any
    has_own_weights = False  # if so, it goes on during the update, and its rounding varies by run
    reports_policy_log_probs = True  # false if top-p or penalties are in the log-probs it reports
    draws_from_policy = True  # false if its tokens follow other probabilities than the trainer's
    logprob_tolerance = 0.0  # the mean gap that its own rounding explains, beyond the trainer's
    max_rows = 2048  # rollouts that it usefully has under way at once

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature
        self.throughput = Throughput()

    @abstractmethod
    def submit(self, request: Request[P]) -> Reply:
        """Accept a request, and return at once. Cancelling the reply withdraws the request."""

    def step(self, ahead: bool = False) -> bool:
        """Work a little on the caller's thread, and say whether there was anything to do there.

        Requests that are sampled ahead go on only if `ahead` is true.
        """
        return False

    def rest(self) -> None:
        """Free what `step` holds, as far as unfinished requests allow, before the model is used."""

    def answer(self, requests: Iterable[Request[P]]) -> list[list[Rollout]]:
        """Submit requests, and wait for all of their rollouts."""
        replies = list(map(self.submit, requests))
        try:
            while self.step():
                pass
            return [reply.result() for reply in replies]
        finally:
            for reply in replies:
                reply.cancel()
            self.rest()

    def score(self, prompts: Sequence[P], rollouts: GroupedRollouts) -> list[list[float]]:
        """Return the engine's log-probs of each prompt's rollouts, end to end, at temperature 1."""
        requests = (
            Request(prompt, count=0, to_score=[rollout.actions for rollout in group])
            for prompt, group in zip(prompts, rollouts, strict=True)
        )
        return [
            [x for each in group for x in each.policy_log_probs] for group in self.answer(requests)
        ]

    def difference(self, prompts: Sequence[P]) -> str | None:
        """Say how the engine's base model or its reading of these prompts is not the trainer's."""
        return None

    def take_throughput(self) -> Throughput:
        """Return the work that has been done since the last call."""
        done, self.throughput = self.throughput, Throughput()
        return done

    @property
    def sampling_ranks(self) -> Sequence[int]:
        """The ranks that can submit requests, which always include rank 0."""
        return range(ranks.world_size())

    def update_weights(self, weights: NamedWeights, version: int) -> None:
        """Sample with these weights from now on, unfinished requests too. Every rank calls it.

        A sampler that runs the policy itself has the weights already, and only notes the version.
        """
        self.weights_version = version

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep whatever the sampler needs for a whole run within the block. Every rank calls it."""
        yield

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Give the sampler its device within the block, if it shares one. Every rank calls it."""
        yield


def first_action_probes(rollouts: Iterable[Rollout]) -> list[Rollout]:
    """Return a few of these rollouts' actions as rollouts of one action each.

    A server scores them in a single request, which is enough to compare its model with another.
    """
    actions = (action for rollout in rollouts for action in rollout.at_chosen(rollout.actions))
    return [Rollout((action,)) for action in dict.fromkeys(actions)][:_PROBED_ACTIONS]
