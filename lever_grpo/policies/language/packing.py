"""Prompts and their completions in one row of tokens, with each prompt in it once.

The row is a tree, flattened: the prompts, with any beginning that some of them share held once, and
then each completion. The linear layers see no padding.
"""

from itertools import chain

import torch

from lever_grpo.models.vision.families import Positions
from lever_grpo.policies.language.media_encoder import ExpandedPrompts
from lever_grpo.policies.language.span_attention import Span
from lever_grpo.rendering.tokens import Completions, Tokens


class Packing:
    """The packed row of one pass: its tokens, their positions, and the indices of each sequence."""

    def __init__(
        self, expanded: ExpandedPrompts, completions: Completions, device: torch.device
    ) -> None:
        self.device = device
        self.tokens: list[int] = []
        self.positions: Positions = []
        self._children: dict[tuple[int, int], int] = {}  # from an index and a token to the next
        self.prompts = list(map(self._add_prompt, expanded.prompts, expanded.positions))
        # A completion's last token predicts nothing, so it is not computed.
        self.completions = [
            [Span(prompt, self._add_completion(tokens[:-1], prompt[-1])) for tokens in group]
            for prompt, group in zip(self.prompts, completions, strict=True)
        ]
        predicting = (span.prefix[-1:] + span.tokens for span in chain(*self.completions))
        self.logit_indices = torch.tensor([*chain(*predicting)], device=device)  # of each token

    def spans(self) -> list[Span]:
        """Return spans that between them compute every token of the row."""
        completions = (span for span in chain(*self.completions) if span.tokens)
        return [*(Span([], prompt) for prompt in self.prompts), *completions]

    def _add_prompt(self, tokens: Tokens, positions: Positions) -> list[int]:
        """Add the tokens that no earlier prompt begins with, and return the indices of all."""
        indices = [-1]
        for token, position in zip(tokens, positions, strict=True):
            index = self._children.setdefault((indices[-1], token), len(self.tokens))
            if index == len(self.tokens):
                self.tokens.append(token)
                self.positions.append(position)
            indices.append(index)
        return indices[1:]

    def _add_completion(self, tokens: Tokens, after: int) -> list[int]:
        """Add tokens that follow the one with this index, and return their indices."""
        start = len(self.tokens)
        self.tokens += tokens
        self.positions += positions_after(self.positions[after], len(tokens))
        return list(range(start, len(self.tokens)))


def positions_after(last: tuple[int, ...], count: int) -> Positions:
    """Return the positions of this many tokens of text, after a token at the position `last`."""
    first = max(last) + 1
    return [(position,) * len(last) for position in range(first, first + count)]
