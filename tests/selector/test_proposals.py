from dataclasses import replace

import numpy as np
import pytest
import torch

from lever_grpo.selector.bank import Query, bank_from_embeddings
from lever_grpo.selector.proposals import beam_search, propose

METHODS = ["helpful", "misleading", "sampled", "random", "nearest", "beam"]


@pytest.fixture
def bank():
    """Row i is the i-th nearest to row 0, and the even rows share its answer."""
    angles = torch.arange(9) / 10
    unlabelled = bank_from_embeddings(torch.stack([angles.cos(), angles.sin()], dim=1))
    return replace(unlabelled, answer_codes=torch.eye(2), answer_ids=torch.arange(9) % 2)


def make_query(bank, pool):
    return Query(id=0, features=bank.features[0], pool=torch.tensor(pool))


def test_each_method_gives_a_different_selection(bank):
    proposed = propose(make_query(bank, range(8, 0, -1)), bank, METHODS, 6, shots=2, seed=0)
    picks = {method: picks for picks, method in proposed.items()}
    assert list(picks) == METHODS
    assert (picks["helpful"], picks["misleading"], picks["nearest"]) == ((2, 4), (1, 3), (1, 2))


def test_a_small_pool_gives_a_small_group(bank):
    assert set(propose(make_query(bank, [4, 5]), bank, METHODS, 8, 2, seed=0)) == {(4, 5), (5, 4)}


def test_beams_come_best_first():
    assert beam_search(np.log([0.1, 0.6, 0.3]), shots=2, width=3) == [(1, 2), (2, 1), (1, 0)]
