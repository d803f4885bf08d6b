"""Two ways to get a greedy answer and the true answers' probabilities from a causal model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lever_grpo.models.pretrained import generate_greedily, left_padded
from lever_grpo.tasks.selection.readers.tree import Node, TokenTree

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Job:
    prompt: Tokens
    answers: tuple[Tokens, ...]
    guesses: tuple[Tokens, ...] = ()


@dataclass(frozen=True)
class Result:
    tokens: Tokens  # the greedy continuation, with the token that stopped it
    probabilities: tuple[float, ...]  # one for each true answer


@dataclass(frozen=True)
class Stop:
    tokens: frozenset[int]
    limit: int

    def reached(self, written: Sequence[int]) -> bool:
        return len(written) >= self.limit or (bool(written) and written[-1] in self.tokens)


Decoder = Callable[[Sequence[Job]], list[Result]]


class TreeDecoder:
    """Hangs the true answers and the guesses below each prompt, and computes them with it.

    While the greedy answer follows one of those branches it is read off without another pass.
    """

    def __init__(self, model: Any, stop: Stop, pass_tokens: int) -> None:
        self.tree = TokenTree(model, pass_tokens)
        self.stop = stop

    def __call__(self, jobs: Sequence[Job]) -> list[Result]:
        ends = [self.tree.add_prompt(job.prompt) for job in jobs]
        leaves = [
            node
            for job, end in zip(jobs, ends, strict=True)
            for branch in (*job.answers, *job.guesses)
            for node in (end, *end.extend(branch))
        ]
        while leaves:
            self.tree.compute(leaves)
            walks = [self._follow(end) for end in ends]
            leaves = [missing for _, missing in walks if missing is not None]
        results = [
            Result(written, tuple(_probability(end.extend(answer)) for answer in job.answers))
            for job, end, (written, _) in zip(jobs, ends, walks, strict=True)
        ]
        for end in ends:
            end.prune()
        self.tree.release()
        return results

    def _follow(self, node: Node) -> tuple[Tokens, Node | None]:
        """The greedy tokens known so far, and the node to compute if they are not finished."""
        written: list[int] = []
        while node.state is not None:
            written.append(node.best_next)
            if self.stop.reached(written):
                return tuple(written), None
            [node] = node.extend([node.best_next])
        return tuple(written), node


def _probability(path: list[Node]) -> float:
    return math.exp(sum(node.log_prob for node in path))


class PlainDecoder:
    """Padded `generate`, then a scoring pass. It suits every model and is the tree's oracle."""

    def __init__(self, model: Any, stop: Stop) -> None:
        self.model = model
        self.stop = stop

    @torch.no_grad()
    def __call__(self, jobs: Sequence[Job]) -> list[Result]:
        ids, mask = left_padded([job.prompt for job in jobs], self.model.device)
        written = generate_greedily(
            self.model, ids, mask, self.stop.limit, sorted(self.stop.tokens)
        )
        scores = iter(self._score([(job.prompt, one) for job in jobs for one in job.answers]))
        return [
            Result(self._cut(tokens), tuple(next(scores) for _ in job.answers))
            for job, tokens in zip(jobs, written.tolist(), strict=True)
        ]

    def _score(self, pairs: list[tuple[Tokens, Tokens]]) -> list[float]:
        ids, mask = left_padded([prompt + answer for prompt, answer in pairs], self.model.device)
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

    def _cut(self, tokens: list[int]) -> Tokens:
        end = next(n for n in range(1, len(tokens) + 1) if self.stop.reached(tokens[:n]))
        return tuple(tokens[:end])
