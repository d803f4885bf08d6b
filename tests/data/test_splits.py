import pytest

from lever_grpo import UserError
from lever_grpo.core.seeds import digest
from lever_grpo.data.rows import Row
from lever_grpo.data.splits import fingerprint, make_splits, subset
from tests.support.commands import data_settings

ROWS = [Row(f"text {i}", (str(i // 20),)) for i in range(100)]


def split(train, val=None, test=None, **changes):
    return make_splits(
        train, val, test, data_settings(**{"max_val": None, "max_test": None} | changes)
    )


def test_missing_splits_are_shuffled_out_of_a_sorted_file(capsys):
    splits = split(ROWS)
    assert [len(rows) for rows in (splits.train, splits.val, splits.test)] == [68, 12, 20]
    assert sorted(splits.train + splits.val + splits.test, key=ROWS.index) == ROWS
    assert len({row.answer for row in splits.test}) == 5
    assert "No data.test" in capsys.readouterr().err


def test_the_seed_and_the_content_decide_and_the_order_does_not():
    assert split(ROWS[::-1]) == split(ROWS)
    assert split(ROWS, seed=1).fingerprint != split(ROWS).fingerprint


def test_a_smaller_training_set_keeps_the_held_out_rows():
    whole, small = split(ROWS), split(ROWS, max_train=10)
    assert (small.train, small.val, small.test) == (whole.train[:10], whole.val, whole.test)


def test_rows_of_the_test_file_leave_training_even_if_they_are_not_evaluated():
    splits = split(ROWS, test=[Row("TEXT  1", ("9",)), ROWS[2], ROWS[3]], max_test=1)
    assert len(splits.train + splits.val) == 97
    assert len(splits.leaks) == 3


def test_copies_of_a_row_never_straddle_a_split():
    splits = split(ROWS * 3)
    train, val, test = (
        {row.key for row in rows} for rows in (splits.train, splits.val, splits.test)
    )
    assert not train & val | train & test | val & test


def test_shares_and_caps_count_questions_and_only_training_keeps_repeats():
    once, repeated = split(ROWS, max_train=10), split(ROWS * 30, max_train=10)
    assert (repeated.val, repeated.test, repeated.leaks) == (once.val, once.test, [])
    assert repeated.train == [row for row in once.train for _ in range(30)]
    assert split(ROWS[9:], test=ROWS[:9] * 32).test == split(ROWS[9:], test=ROWS[:9]).test


def test_too_few_rows():
    with pytest.raises(UserError, match="too few rows"):
        split(ROWS[:2])


def test_keys_order_and_fingerprints_are_the_digests_that_stored_runs_hold():
    rows = [Row(f'É  "{i % 700}"', (str(i),)) for i in range(1500)]
    assert rows[0].key == digest('é "0"')[:24]
    ordered = sorted(rows, key=lambda row: (digest(3, row.key), row.input, str(row.content)))
    assert subset(rows, "train", None, seed=3) == ordered
    assert fingerprint(rows) == digest([row.content for row in rows])[:16]
