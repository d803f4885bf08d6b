"""Prompts and completions as the tokens that a model reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from lever_grpo.data.media import Medium

Tokens = tuple[int, ...]
Completions = Sequence[Sequence[Tokens]]  # a group of completions for each prompt


@dataclass(frozen=True, eq=False, kw_only=True)
class Rendered:
    """A tokenised prompt, with its images or video."""

    tokens: Tokens  # each medium is a single placeholder here, since its length can vary
    media: tuple[Medium, ...] = ()
    text: str = ""  # the text of `tokens`; set only if there are media

    @property
    def length(self) -> int:
        """The prompt's length in tokens. A subclass that has measured its media counts them."""
        return len(self.tokens)

    @property
    def parts(self) -> tuple["Rendered", ...]:
        """The stretches that were tokenised apart, and so have their media expanded apart."""
        return (self,)

    def room(self, max_new_tokens: int) -> int:
        """Return how many tokens may be sampled after the prompt, under this setting."""
        return max_new_tokens


def token_count_bound(text: str) -> int:
    """Return an upper bound on the number of tokens in a text, without tokenising it.

    No token is shorter than a byte. The margin is for tokens that stand around the text, or that
    split differently at its edges.
    """
    return len(text.encode()) + 8
