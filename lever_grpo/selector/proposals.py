"""Heuristics that propose selections for the reader to score, before a selector is trained.

Two of the methods look at the training query's true answer. That only steers the search: every
reward still comes from the reader, and the selector never sees a query's answer.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from lever_grpo.config.selector import Method
from lever_grpo.core.seeds import random_for
from lever_grpo.selector.bank import Bank, Query
from lever_grpo.selector.network import TEMPERATURE

Picks = tuple[int, ...]
_ANSWER_WEIGHT = 100.0  # outweighs any gap in similarity
_ATTEMPTS = 4


def propose(
    query: Query, bank: Bank, methods: Sequence[Method], count: int, shots: int, seed: int
) -> dict[Picks, Method]:
    """Return up to `count` distinct selections of `shots` bank ids, each mapped to its method.

    The methods take turns. `query` must be row `query.id` of the bank.
    """
    rng = random_for(seed, "propose", query.id)
    logits = (bank.vectors[query.pool] @ query.features[0]).numpy() / TEMPERATURE  # [candidates]
    codes = bank.answer_codes[bank.answer_ids[query.pool]]
    answer_match = (codes @ bank.answer_codes[bank.answer_ids[query.id]]).numpy()
    scores = {
        "helpful": logits + _ANSWER_WEIGHT * answer_match,
        "misleading": logits - _ANSWER_WEIGHT * answer_match,
        "nearest": logits,
        "sampled": logits,
        "random": np.zeros_like(logits),
    }

    def draw_selections(method: Method) -> list[Picks]:
        """Return a few selections by one method, as positions in the pool."""
        if method == "beam":
            return beam_search(logits, shots, count)
        noise = rng.gumbel(size=(_ATTEMPTS, len(logits)))
        noise[0] *= method in ("sampled", "random")  # the others try without noise first
        return [tuple(np.argsort(-scores[method] - row, kind="stable")[:shots]) for row in noise]

    proposed: dict[Picks, Method] = {}
    for method in itertools.islice(itertools.cycle(methods), count * _ATTEMPTS):
        if unseen := [picks for picks in draw_selections(method) if picks not in proposed]:
            proposed[unseen[0]] = method
        if len(proposed) == count:
            break
    pool = query.pool.tolist()
    return {tuple(pool[i] for i in picks): method for picks, method in proposed.items()}


def beam_search(logits: np.ndarray, shots: int, width: int) -> list[Picks]:
    """Return the `width` likeliest sequences of `shots` distinct indices, the likeliest first.

    Each pick follows the softmax of `logits`, [candidates], over the indices not yet picked.
    """
    beams: list[tuple[float, Picks]] = [(0.0, ())]
    for _ in range(shots):
        extended = []
        for score, picks in beams:
            remaining = [i for i in np.argsort(-logits, kind="stable").tolist() if i not in picks]
            log_norm = logsumexp(logits[remaining])
            extended += [(score + logits[i] - log_norm, (*picks, i)) for i in remaining[:width]]
        beams = sorted(extended, reverse=True)[:width]
    return [picks for _, picks in beams]
