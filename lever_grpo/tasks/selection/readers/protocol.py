"""What the selector's task asks of a reader."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from lever_grpo.data.media import Medium


@dataclass(frozen=True)
class Request:
    prompt: str
    answers: tuple[str, ...]  # the distinct true answers, as they would continue the prompt
    guesses: tuple[str, ...] = ()  # likely continuations; they save time and change no result
    images: tuple[Medium, ...] = ()
    pieces: tuple[str, ...] = ()  # with images: the prompt's text before, between and after them


@dataclass(frozen=True)
class Reading:
    text: str  # the greedy continuation, up to its first line break
    probability: float | None  # summed over the true answers; None if the reader can't score text


Keep = Callable[[dict[int, Reading]], None]  # by position among the requests


class Reader(Protocol):
    @property
    def identity(self) -> Mapping[str, object]:
        """Everything besides the request that affects a reading."""

    def read(self, requests: Sequence[Request], keep: Keep) -> None:
        """Hand readings to `keep` as they finish, from any thread. A failed one is left out."""


def first_line(text: str) -> str:
    return text.partition("\n")[0].strip()
