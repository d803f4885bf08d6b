"""Two ways to get a greedy answer and the true answers' probabilities from a causal model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lever_grpo.models.pretrained import generate_greedily, pad_left
from lever_grpo.selector.readers.tree import Node, TokenTree

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class TokenizedRequest:
    """A reader's `Request` as token ids: the prompt, the true answers, and likely continuations."""

    prompt: Tokens
    answers: tuple[Tokens, ...]
    guesses: tuple[Tokens, ...] = ()


@dataclass(frozen=True)
class DecodeResult:
    """A decoder's output for one request."""

    tokens: Tokens  # the greedy continuation, with the token that stopped it
    probabilities: tuple[float, ...]  # one for each true answer


@dataclass(frozen=True)
class StopCondition:
    """The rule that ends decoding: any of `tokens`, or reaching `max_new_tokens`."""

    tokens: frozenset[int]
    max_new_tokens: int

    def reached(self, generated: Sequence[int]) -> bool:
        """Return whether decoding ends after the `generated` tokens."""
        is_full = len(generated) >= self.max_new_tokens
        return is_full or (bool(generated) and generated[-1] in self.tokens)


class TreeDecoder:
    """A decoder that puts a batch in a token tree, so that shared prefixes are computed once.

    The true answers and the guesses are branches below each prompt, and are computed with it. While
    the greedy answer follows one of those branches, it is read off without another pass.
    """

    def __init__(self, model: Any, stop: StopCondition, tokens_per_pass: int) -> None:
        self.tree = TokenTree(model, tokens_per_pass)
        self.stop = stop

    def __call__(self, requests: Sequence[TokenizedRequest]) -> list[DecodeResult]:
        """Return each request's greedy continuation and its true answers' probabilities."""
        prompt_ends = [self.tree.add_prompt(request.prompt) for request in requests]
        leaves = [
            node
            for request, end in zip(requests, prompt_ends, strict=True)
            for branch in (*request.answers, *request.guesses)
            for node in (end, *end.extend(branch))
        ]
        while leaves:
            self.tree.compute(leaves)
            walks = [self._follow_greedy(end) for end in prompt_ends]
            leaves = [next_node for _, next_node in walks if next_node is not None]
        results = []
        for request, end, (generated, _) in zip(requests, prompt_ends, walks, strict=True):
            log_probs = (sum(node.log_prob for node in end.extend(ids)) for ids in request.answers)
            results.append(DecodeResult(generated, tuple(map(math.exp, log_probs))))
            end.prune()
        self.tree.release()
        return results

    def _follow_greedy(self, node: Node) -> tuple[Tokens, Node | None]:
        """Return the greedy tokens known after `node`, and the next node to compute, or None."""
        generated: list[int] = []
        while node.kv is not None:
            generated.append(node.greedy_token)
            if self.stop.reached(generated):
                return tuple(generated), None
            [node] = node.extend([node.greedy_token])
        return tuple(generated), node


class PlainDecoder:
    """A decoder that runs a padded `generate`, and then a forward pass to score the answers.

    It suits every model, and is the reference that `TreeDecoder` is checked against.
    """

    def __init__(self, model: Any, stop: StopCondition) -> None:
        self.model = model
        self.stop = stop

    @torch.no_grad()
    def __call__(self, requests: Sequence[TokenizedRequest]) -> list[DecodeResult]:
        """Return each request's greedy continuation and its true answers' probabilities."""
        ids, mask = pad_left([request.prompt for request in requests], self.model.device)
        stop_ids = sorted(self.stop.tokens)
        generated = generate_greedily(self.model, ids, mask, self.stop.max_new_tokens, stop_ids)
        pairs = [(request.prompt, answer) for request in requests for answer in request.answers]
        scores = iter(self._answer_probabilities(pairs))
        return [
            DecodeResult(self._cut_at_stop(tokens), tuple(next(scores) for _ in request.answers))
            for request, tokens in zip(requests, generated.tolist(), strict=True)
        ]

    def _answer_probabilities(self, pairs: list[tuple[Tokens, Tokens]]) -> list[float]:
        """Return the probability of the answer given the prompt, for each (prompt, answer) pair."""
        ids, mask = pad_left([prompt + answer for prompt, answer in pairs], self.model.device)
        longest = max(len(answer) for _, answer in pairs)
        logits = self.model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=(mask.cumsum(-1) - 1).clamp(min=0),
            logits_to_keep=longest + 1,
        ).logits[:, -longest - 1 : -1]  # [pairs, longest, vocabulary]
        log_probs = logits.float().log_softmax(-1).gather(-1, ids[:, -longest:, None])[..., 0]
        return [
            math.exp(sum(row[-len(answer) :]))
            for row, (_, answer) in zip(log_probs.tolist(), pairs, strict=True)
        ]

    def _cut_at_stop(self, tokens: list[int]) -> Tokens:
        """Return the tokens up to and including the one that stops decoding, with no padding."""
        length = next(n for n in range(1, len(tokens) + 1) if self.stop.reached(tokens[:n]))
        return tuple(tokens[:length])
