"""Which selections to have the reader score, before there is a trained selector to sample them.

Two of the methods look at the training query's true answer. That only steers the search: every
reward still comes from the reader, and the selector never sees a query's answer.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from lever_grpo.config.selector import Method
from lever_grpo.core.seeds import random_for
from lever_grpo.policies.selector.bank import Bank, Query
from lever_grpo.policies.selector.network import TEMPERATURE

Picks = tuple[int, ...]
_ANSWER_FIRST = 100.0  # outweighs any gap in similarity
_TRIES = 4


def propose(
    query: Query, bank: Bank, methods: Sequence[Method], count: int, shots: int, seed: int
) -> dict[Picks, Method]:
    """Up to `count` different selections for a query that is row `query.id` of the bank."""
    rng = random_for(seed, "propose", query.id)
    near = (bank.vectors[query.pool] @ query.features[0]).numpy() / TEMPERATURE  # [candidates]
    codes = bank.answer_codes[bank.answer_ids[query.pool]]
    agrees = (codes @ bank.answer_codes[bank.answer_ids[query.id]]).numpy()
    merits = {
        "helpful": near + _ANSWER_FIRST * agrees,
        "misleading": near - _ANSWER_FIRST * agrees,
        "nearest": near,
        "sampled": near,
        "random": np.zeros_like(near),
    }

    def options(method: Method) -> list[Picks]:
        if method == "beam":
            return beam_search(near, shots, count)
        noise = rng.gumbel(size=(_TRIES, len(near)))
        noise[0] *= method in ("sampled", "random")  # the others try their very best first
        return [tuple(np.argsort(-merits[method] - row, kind="stable")[:shots]) for row in noise]

    found: dict[Picks, Method] = {}
    for method in itertools.islice(itertools.cycle(methods), count * _TRIES):
        if new := [picks for picks in options(method) if picks not in found]:
            found[new[0]] = method
        if len(found) == count:
            break
    pool = query.pool.tolist()
    return {tuple(pool[i] for i in picks): method for picks, method in found.items()}


def beam_search(logits: np.ndarray, shots: int, width: int) -> list[Picks]:
    """The likeliest ordered picks without repeats, the best first."""
    beams: list[tuple[float, Picks]] = [(0.0, ())]
    for _ in range(shots):
        grown = []
        for score, picks in beams:
            left = [i for i in np.argsort(-logits, kind="stable").tolist() if i not in picks]
            total = logsumexp(logits[left])
            grown += [(score + logits[i] - total, (*picks, i)) for i in left[:width]]
        beams = sorted(grown, reverse=True)[:width]
    return [picks for _, picks in beams]
