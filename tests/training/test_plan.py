from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lever_grpo import UserError
from lever_grpo.config.algorithm import EasyToHard, PositiveFirst
from lever_grpo.config.schema import TaskMix
from lever_grpo.core.rollouts import Example, Group, RewardResult, Rollout
from lever_grpo.policies.memory_plan import MicroBatchLimit
from lever_grpo.policies.micro_batches import micro_batches
from lever_grpo.training.plan import Epochs, allocate_batch

EXAMPLES = [Example(id=i) for i in range(8)]
SUCCESS = [0, 0.5, 0, 1, 0.25, 0, 0.75, 0]


def epochs(count, seed=0, **options):
    plan = list(Epochs(EXAMPLES, 3, seed=seed, mix={}, epochs=count, **options))
    return [[i for b in plan if b.epoch == e for i in b.positions] for e in range(count)]


def test_an_epoch_is_a_shuffle_that_follows_from_the_seed():
    first, second = epochs(2)
    assert sorted(first) == sorted(second) == list(range(8))
    assert first != second
    assert epochs(3)[:2] == [first, second] != epochs(2, seed=1)


def test_positive_first():
    rule = PositiveFirst(name="positive_first", epochs=1)
    assert list(map(sorted, epochs(2, curriculum=rule, success_rates=SUCCESS))) == [
        [1, 3, 4, 6],
        [*range(8)],
    ]
    assert len(epochs(1, curriculum=rule, success_rates=[0] * 8)[0]) == 8


def test_easy_to_hard():
    rule = EasyToHard(name="easy_to_hard", epochs=3, start_share=0.25)
    eligible = list(map(sorted, epochs(4, curriculum=rule, success_rates=SUCCESS)))
    assert eligible == [[3, 6], [1, 3, 4, 6], [0, 1, 2, 3, 4, 6], [*range(8)]]


def test_every_step_holds_each_task_in_its_share():
    examples = [Example(id=i, task="rare" if i < 3 else "common") for i in range(40)]
    for batch in Epochs(examples, 8, seed=0, mix={"common": TaskMix(share=3)}, epochs=2):
        assert Counter(examples[i].task for i in batch.positions) == {"common": 6, "rare": 2}
    assert allocate_batch(4, {"a": 1000, "b": 1}) == {"a": 3, "b": 1}
    with pytest.raises(UserError, match="can't hold each of the 2 tasks"):
        allocate_batch(1, {"a": 1, "b": 1})


@given(st.lists(st.integers(0, 5), max_size=6), st.integers(1, 7), st.integers(1, 4))
def test_each_sample_counts_once_and_ranks_make_as_many_passes(sizes, size, ranks):
    numbers = iter(range(99))
    groups = [
        Group(Example(id=i), [Rollout((next(numbers),)) for _ in range(n)], [RewardResult(0)] * n)
        for i, n in enumerate(sizes)
    ]
    shares = [micro_batches(groups, MicroBatchLimit(size), rank, ranks) for rank in range(ranks)]
    counted = [part for share in shares for part in share if not part.is_filler]
    assert len({len(share) for share in shares}) == 1
    assert sorted(row for part in counted for row in part.rows) == list(range(sum(sizes)))
    for part in counted:
        assert len(part.rows) <= size
        assert [sample.actions[0] for group in part.rollouts for sample in group] == part.rows


@given(st.lists(st.lists(st.integers(1, 2000), min_size=1, max_size=8), min_size=1, max_size=16))
def test_ranks_get_equal_tokens_to_within_one_rollout(lengths):
    groups = [Group(Example(id=0), [Rollout((0,) * n) for n in group], []) for group in lengths]
    limit = MicroBatchLimit(99, tokens=lambda group: [len(x.actions) for x in group.rollouts])
    by_row = [length for group in lengths for length in group]
    for rank in range(4):
        parts = [part for part in micro_batches(groups, limit, rank, 4) if not part.is_filler]
        tokens = sum(by_row[row] for part in parts for row in part.rows)
        assert abs(tokens - sum(by_row) / 4) <= max(by_row)
