"""What the selector's task asks of a reader."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Request:
    prompt: str
    answers: tuple[str, ...]  # the distinct true answers, as they would continue the prompt
    guesses: tuple[str, ...] = ()  # likely continuations; they save time and change no result


@dataclass(frozen=True)
class Reading:
    text: str  # the greedy continuation, up to its first line break
    probability: float | None  # summed over the true answers; None if the reader can't score text


class Reader(Protocol):
    @property
    def identity(self) -> Mapping[str, object]:
        """Everything besides the request that affects a reading."""

    def read(self, requests: Sequence[Request]) -> Iterator[dict[int, Reading]]:
        """Yield readings by position as they finish. A request that failed is left out."""


def first_line(text: str) -> str:
    return text.partition("\n")[0].strip()
