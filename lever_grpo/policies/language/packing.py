"""Prompts and their completions in one row of tokens, with each prompt in it once.

The row is a tree, flattened: the prompts, with any beginning that some of them share held once, and
then each completion. The linear layers see no padding. Attention gathers what each token may see.

With a prefix cache, the tree goes on from the cache's. Indices count the cache's tokens first, and
the row holds only the tokens that the cache lacks.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from lever_grpo.models.tuning import DeviceTuning
from lever_grpo.models.vision.families import Positions
from lever_grpo.policies.language.attention import CausalAttention, length_buckets
from lever_grpo.policies.language.decoding.prefix_cache import PrefixCache
from lever_grpo.policies.language.media_encoder import ExpandedPrompts
from lever_grpo.rendering.tokens import Completions, Tokens

# A completion of this many tokens, and this many times its prompt's, attends as one whole sequence
# with its prompt. The plain causal kernel then saves more than the prompt's queries cost again.
_LONG_COMPLETION, _TIMES_ITS_PROMPT = 512, 4


class _Span(NamedTuple):
    """Tokens that attend causally to each other and to a prefix, all as indices into the row."""

    prefix: list[int]
    tokens: list[int]


class Packing:
    """The packed row of one pass, and the attention between its tokens."""

    def __init__(
        self,
        expanded: ExpandedPrompts,
        completions: Completions,
        tuning: DeviceTuning,
        device: torch.device,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.tuning, self.prefixes = tuning, prefixes
        self._tokens: list[int] = []
        self._positions: Positions = []
        self._tree = prefixes or PrefixCache()
        self._feature_keys = expanded.feature_keys
        self._cached = cached = self._tree.size
        positions = expanded.positions or [[(i,) for i in range(len(p))] for p in expanded.prompts]
        self.prompts = list(map(self._add_prompt, expanded.prompts, positions))  # their indices
        self.next_positions = [max(prompt[-1]) + 1 for prompt in positions]  # after each prompt
        # A completion's last token predicts nothing, so it is not computed.
        branches = [
            [_Span(prompt, self._add_completion(tokens[:-1], start)) for tokens in group]
            for prompt, start, group in zip(
                self.prompts, self.next_positions, completions, strict=True
            )
        ]
        tensor = partial(torch.tensor, dtype=torch.long, device=device)
        self.tokens = tensor([self._tokens])
        axes = tensor(self._positions).T  # [axes, row]
        self.positions = axes if len(axes) == 1 else axes[:, None]
        self.prompt_ends = tensor([prompt[-1] for prompt in self.prompts]) - cached
        self.targets = tensor([*chain(*chain(*completions))])  # every completion's tokens
        predicting = (span.prefix[-1:] + span.tokens for span in chain(*branches))
        self.logit_indices = tensor([*chain(*predicting)]) - cached  # what predicts each target

        if prefixes:
            blocks = _blocks([*_new_spans(self.prompts, cached), *chain(*branches)])
        else:
            blocks = _blocks([*chain(*map(_spans, self.prompts, branches))])
        self._shapes = [
            (len(block), len(block[0].prefix), len(block[0].tokens)) for block in blocks
        ]
        spans = [*chain(*blocks)]
        queries = [*chain(*(span.tokens for span in spans))]
        output_of = {index: i for i, index in enumerate(queries)}
        self._outputs = tensor([output_of[index] for index in range(cached, self._tree.size)])
        self._queries = (tensor(queries) - cached).clamp(min=0)
        self._keys = tensor([*chain(*(span.prefix + span.tokens for span in spans))]).clamp(min=0)
        self._attention = CausalAttention(max(sum(shape[1:]) for shape in self._shapes), tuning)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Compute one layer's attention. The inputs and the result are [row, heads, dim].

        With a prefix cache, the keys and values have the cache's before the row's.
        """
        query_counts = [spans * length for spans, _, length in self._shapes]
        key_counts = [spans * (prefix + length) for spans, prefix, length in self._shapes]
        # One gather serves all blocks, since its backward pass fills a tensor of the whole row.
        blocks = zip(
            query.to(value.dtype).index_select(0, self._queries).split(query_counts),
            key.to(value.dtype).index_select(0, self._keys).split(key_counts),
            value.index_select(0, self._keys).split(key_counts),
            strict=True,
        )
        outputs = []
        for (spans, *_), block in zip(self._shapes, blocks, strict=True):
            q, k, v = (states.unflatten(0, (spans, -1)).transpose(1, 2) for states in block)
            outputs.append(self._attention(q, k, v, scale, window).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._outputs)

    def _add_prompt(self, tokens: Tokens, positions: Positions) -> list[int]:
        """Add the tokens that no earlier prompt begins with, and return the indices of all."""
        indices = [-1]
        for token, position in zip(tokens, positions, strict=True):
            key: Hashable = token if token >= 0 else self._feature_keys[-1 - token]
            index = self._tree.children.get((indices[-1], key))
            # The last token's output gives the first logits, and the cache holds no outputs.
            if index is None or (index < self._cached and len(indices) == len(tokens)):
                index = self._tree.add(indices[-1], [key])
                self._tokens.append(token)
                self._positions.append(position)
            indices.append(index)
        return indices[1:]

    def _add_completion(self, tokens: Tokens, position: int) -> list[int]:
        """Add tokens whose positions count on from `position`, and return their indices."""
        start, axes = self._tree.size, len(self._positions[0])
        self._tree.size += len(tokens)
        self._tokens += tokens
        self._positions += [(position + i,) * axes for i in range(len(tokens))]
        return list(range(start, self._tree.size))


def _spans(prompt: list[int], branches: Sequence[_Span]) -> list[_Span]:
    """Return spans that between them compute every token of a prompt and its completions."""
    long = max(_LONG_COMPLETION, _TIMES_ITS_PROMPT * len(prompt))
    whole = [_Span([], prompt + span.tokens) for span in branches if len(span.tokens) >= long]
    short = [span for span in branches if 0 < len(span.tokens) < long]
    return (whole or [_Span([], prompt)]) + short


def _new_spans(prompts: Sequence[list[int]], cached: int) -> list[_Span]:
    """Return a span for the tokens that each prompt was the first to add to the tree."""
    spans, known = [], cached
    for prompt in prompts:
        if (split := bisect_left(prompt, known)) < len(prompt):
            spans.append(_Span(prompt[:split], prompt[split:]))
            known = prompt[-1] + 1
    return spans


def _blocks(spans: Sequence[_Span]) -> list[list[_Span]]:
    """Batch spans that have equally long prefixes and similar lengths, padded at the end with -1.

    Attention is causal, so no real token sees the padding, and it needs no mask.
    """
    by_prefix = defaultdict(list)
    for span in spans:
        by_prefix[len(span.prefix)].append(span)
    blocks = []
    for alike in by_prefix.values():
        for bucket in length_buckets([len(span.tokens) for span in alike]):
            longest = len(alike[bucket[0]].tokens)
            members = (alike[i] for i in bucket)
            blocks.append([_Span(p, (tokens + [-1] * longest)[:longest]) for p, tokens in members])
    return blocks
