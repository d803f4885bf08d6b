"""The tool-use recipe, where only the right tool has the answer and SFT does not say which."""

from collections import Counter

import pytest

from lever_grpo.tasks.tool_use import Records, ShuffledRecords, make_sample_data, right_number


def accuracy(kind, tool):
    """Return the mean reward for repeating what a tool says, when the question is of an age."""
    environments = [kind() for _ in range(300)]
    for seed, records in enumerate(environments):
        records.reset("Ada", "age", seed)
    replies = [str(getattr(records, tool)("Ada")) for records in environments]
    return sum(right_number(replies, environments)) / len(environments)


def test_only_the_right_tools_own_result_is_right():
    assert accuracy(Records, "age") == 1
    assert accuracy(Records, "weight") == 0
    assert accuracy(ShuffledRecords, "age") < 0.04


def test_demonstrations_call_any_tool_and_no_person_is_in_two_splits():
    splits = make_sample_data(0)
    called = Counter((row["fact"], row["completion"][1]["name"]) for row in splits["train"])
    assert [count / len(splits["train"]) for count in called.values()] == pytest.approx(
        [1 / 9] * 9, abs=0.04
    )
    people = [{row["person"] for row in rows} for rows in splits.values()]
    assert len(set.union(*people)) == sum(map(len, people))
