"""The interface of a reader: the frozen model that answers a query, given its demonstrations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from lever_grpo.data.media import Medium


@dataclass(frozen=True)
class Request:
    """A few-shot prompt for the reader to continue, with the true answers to be scored."""

    prompt: str
    answers: tuple[str, ...]  # the distinct true answers, as they would continue the prompt
    guesses: tuple[str, ...] = ()  # likely continuations; they save time and change no result
    images: tuple[Medium, ...] = ()
    pieces: tuple[str, ...] = ()  # with images: the prompt's text before, between and after them


@dataclass(frozen=True)
class Reading:
    """The reader's response to a request: its answer, and its probability of a true one."""

    text: str  # the greedy continuation, up to its first line break
    probability: float | None  # summed over the true answers; None if the reader can't score text


# A callback that stores finished readings, keyed by their position among the requests.
OnReadings = Callable[[dict[int, Reading]], None]


class Reader(Protocol):
    """A frozen model that continues prompts greedily and, if it can, scores the true answers."""

    @property
    def identity(self) -> Mapping[str, object]:
        """The settings, besides the request, that affect a reading. They go into its cache key."""

    def read(self, requests: Sequence[Request], on_readings: OnReadings) -> None:
        """Run the requests, and pass readings to `on_readings` as they finish, from any thread.

        A request that fails is left out.
        """


def first_line(text: str) -> str:
    """Return the text before the first line break, without surrounding whitespace."""
    return text.partition("\n")[0].strip()
