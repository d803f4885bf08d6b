"""The interface between sampling and training: rollouts come out, and new weights go in."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Generic, TypeVar

from torch import Tensor

from lever_grpo.core.rollouts import Rollout

P = TypeVar("P", contravariant=True)
NamedWeights = Iterable[tuple[str, Tensor]]  # each whole, and gathered only when it is reached

SCORED_ACTIONS = 8  # of a rollout that a server is checked on, since each may take a request


class Sampler(ABC, Generic[P]):
    """Continues prompts without gradient, and reports the log-prob of each action that it takes."""

    temperature: float  # training computes its log-probs at this temperature too
    weights_version: int | None = 0  # of the weights that it samples with; None before it has any
    reports_policy_log_probs = True  # false if top-p or penalties are in the log-probs it reports
    draws_from_policy = True  # false if its tokens follow other probabilities than the trainer's
    logprob_tolerance = 0.0  # the mean gap that its own rounding explains, beyond the trainer's

    @abstractmethod
    def sample(
        self, prompts: Sequence[P], count: int, seeds: Sequence[int] | None
    ) -> list[list[Rollout]]:
        """Return `count` rollouts of each prompt, which follow from that prompt's seed alone.

        Without seeds, it takes the likeliest action at every turn.
        """

    def episode_batches(self, lengths: Sequence[int]) -> list[list[int]]:
        """Divide episodes with prompts of these lengths into runs that can be under way at once."""
        return [list(range(len(lengths)))] if lengths else []

    def caching_prefixes(self) -> AbstractContextManager[None]:
        """Reuse the KV cache between the requests made within the block.

        A server has such a cache of its own.
        """
        return nullcontext()

    def update_weights(self, weights: NamedWeights, version: int) -> None:
        """Sample with these weights from now on, and mark rollouts with their version.

        Every rank calls it. A sampler that runs the policy itself has the weights already, and only
        notes the version.
        """
        self.weights_version = version

    @contextmanager
    def at_temperature(self, temperature: float) -> Iterator[None]:
        """Sample at another temperature within the block."""
        usual, self.temperature = self.temperature, temperature
        try:
            yield
        finally:
            self.temperature = usual

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep whatever the sampler needs running within the block. Every rank calls it."""
        yield


class RemoteSampler(Sampler[P]):
    """A sampler with its own copy of the model, in a server that rank 0 alone talks to."""

    weights_version: int | None = None

    @abstractmethod
    def score(self, prompts: Sequence[P], rollouts: Sequence[Rollout]) -> list[list[float]]:
        """Return the server's log-probs of one rollout of each prompt, at temperature 1."""

    @abstractmethod
    def difference(self, prompts: Sequence[P]) -> str | None:
        """Say how the server's base model or its reading of these prompts is not the trainer's."""

    def make_room(self) -> None:
        """Free the memory that this rank has cached, if the server is about to need it."""
