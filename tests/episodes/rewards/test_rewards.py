import asyncio
import functools
import math
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from lever_grpo import UserError
from lever_grpo.config.language import Functions
from lever_grpo.episodes.rewards import functions as reward_functions
from lever_grpo.episodes.rewards.batch import RewardBatch
from lever_grpo.episodes.rewards.combined import Rewards
from lever_grpo.episodes.rewards.scoring import Unscored

CALL = RewardBatch(
    columns={"completions": ["a", "b", "c", "d"], "extra": [1, 1, 2, 2]},
    shared={},
    groups=[slice(0, 2), slice(2, 4)],
    locations=["rows.csv, row 1", "rows.csv, row 2"],
    seeds=[0, 1],
)


def results_of(*functions, call=CALL, **changes):
    """Apply reward functions to a call. A list stands for a function that returns it."""

    def from_list(values):
        return lambda completions, **_: (
            values[:2] if "a" in str(completions[0])[-3:] else values[2:]
        )

    named = {
        f"f{i}": function if callable(function) else from_list(function)
        for i, function in enumerate(functions)
    }
    settings = {"name": "functions", "functions": list(named), "weights": None, "accuracy": None}
    settings |= {"correct_at": 1, "timeout": 20, "retries": 0} | changes
    return [result for group in Rewards(Functions(**settings), named)(call) for result in group]


def totals(*functions, **changes):
    return [result.reward for result in results_of(*functions, **changes)]


def test_weights_and_the_kinds_of_number():
    values = (
        np.array([1, 0, 0, 0]),
        torch.tensor([0.0, 1, 0, 0]),
        [False, False, True, torch.tensor(2)],
    )
    assert totals(*values, weights=[1, 0.5, -1]) == [1, 0.5, -1, -2]


def test_none_for_a_whole_group_does_not_apply_and_for_a_part_is_not_scored():
    results = results_of([None, None, 1, math.nan], [2, 3, 4, 5])
    assert [result.reward for result in results] == [2, 3, 5, None]
    assert results[0].terms == {"f1": 2}
    assert totals([None] * 4) == [None] * 4
    assert totals([Unscored()] * 2 + [1, 1], [2] * 4) == [None, None, 3, 3]


def test_a_function_of_weight_zero_is_a_metric():
    results = results_of([0.1] * 4, [1, None, 0, 1], weights=[1, 0], accuracy=["f1"])
    assert [result.reward for result in results] == [0.1] * 4
    assert [result.correct for result in results] == [True, False, False, True]


def test_accuracy_never_falls_to_another_function():
    assert [result.correct for result in results_of([None, None, 1, 0], [1] * 4)] == [
        False,
        False,
        True,
        False,
    ]


def test_async_functions_keep_one_event_loop():
    loops = set()

    async def function(extra, **_):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return extra

    assert totals(function) == totals(function) == [1, 1, 2, 2]
    assert len(loops) == 1


def test_sync_functions_run_on_the_main_thread_and_may_use_alarms():
    def function(completions, log_metric):
        signal.alarm(0)
        log_metric("seen", len(completions))
        return [threading.current_thread() is threading.main_thread()] * 2

    assert [(result.reward, result.metrics) for result in results_of(function)] == [
        (1, {"seen": 2})
    ] * 4


async def hangs_async(extra):
    await asyncio.sleep(60 * (2 in extra))
    return extra


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda extra: [1 / (2 - x) for x in extra], r"raised ZeroDivisionError.* at .*\.py:\d+"),
        (lambda extra: [x for x in extra if x == 1], "returned 0 values for 2 completions"),
        (
            lambda extra: [x if x == 1 else "0.5" for x in extra],
            "returned a reward that can't be used: '0.5' is neither",
        ),
        (
            lambda extra: [x if x == 1 else math.inf for x in extra],
            "returned a reward that can't be used: inf is neither",
        ),
        (lambda extra: 1.0 if 2 in extra else extra, "returned a float, not a list"),
        (hangs_async, "took longer than reward.timeout=0.5 seconds"),
    ],
)
def test_a_fault_names_the_function_and_the_row(function, expected):
    with pytest.raises(
        UserError, match=rf"function f1 {expected}.*, on rows.csv, row 2\. reward.on_"
    ):
        results_of([0] * 4, function, timeout=0.5)


def test_a_missing_column_is_named():
    with pytest.raises(UserError, match=r"f0 raised TypeError.*'solution'"):
        results_of(lambda completions, solution, **_: [])


def failing(times):
    """Return a reward function whose first calls raise, and that logs each call's number."""
    calls = []

    def function(extra, log_metric):
        calls.append(extra)
        log_metric("call", len(calls))
        if len(calls) <= times:
            raise ConnectionError("reset")
        return extra

    return function


def test_a_failed_call_is_made_again_and_only_the_last_one_logs(monkeypatch):
    monkeypatch.setattr(reward_functions, "_FIRST_PAUSE", 0)
    results = results_of(failing(4), retries=2)
    assert [result.reward for result in results] == [1, 1, 2, 2]
    assert results[0].metrics == {"call": 5.5}


def test_a_fault_that_is_not_a_rows_blames_none():
    with pytest.raises(UserError, match="ConnectionError") as error:
        results_of(failing(99))
    assert "rows.csv" not in str(error.value)


@pytest.mark.parametrize("weight", [1, 0])
def test_skip_leaves_only_the_failing_group_unscored(weight, capsys):
    functions = [5] * 4, lambda extra: [0 / (2 - x) for x in extra]
    assert totals(*functions, weights=[1, weight], on_error="skip") == [5, 5, None, None]
    assert "row 2. Such groups are left unscored. (1 so far" in capsys.readouterr().err


@pytest.mark.parametrize("on_error", ["stop", "skip"])
@pytest.mark.parametrize(
    ("setting", "function"),
    [
        ("messages", lambda completions: [len(one[0]["content"]) for one in completions]),
        ("text", lambda completions: [len(one.strip()) for one in completions]),
    ],
)
def test_the_other_type_of_completion_is_named_and_can_be_had(setting, function, on_error):
    call = CALL.with_completions(as_text=setting != "text")
    with pytest.raises(UserError, match=f"set reward.completions={setting}"):
        results_of(function, call=call, on_error=on_error)
    assert totals(function, call=call, completions=setting) == [1] * 4


def test_a_decorated_function_gets_what_its_wrapper_needs():
    def batched(function):
        @functools.wraps(function)
        def wrapper(completions, extra, **kwargs):
            return list(map(function, completions, extra))

        return wrapper

    def passing_on(function):
        @functools.wraps(function)
        def wrapper(*args, tries=1, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    def score(text, truth):
        return len(text) + truth

    assert totals(batched(score)) == totals(passing_on(batched(score))) == [2, 2, 3, 3]
    assert totals(passing_on(lambda extra: extra)) == [1, 1, 2, 2]


VERL_COLUMNS = {
    "data_source": ["x", "x", "y", "y"],
    "reward_model": [{"style": "rule", "ground_truth": truth} for truth in "aadd"],
    "extra_info": [{"bonus": 10}] * 4,
}
VERL_CALL = replace(CALL, columns=CALL.columns | VERL_COLUMNS).with_completions(as_text=False)


def test_verls_compute_score_gets_each_completion_as_text():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return (solution_str == ground_truth) + extra_info["bonus"] * (data_source == "y")

    assert totals(compute_score, call=VERL_CALL) == [1, 0, 10, 11]
    with pytest.raises(UserError, match="no column reward_model or ground_truth or answer"):
        totals(compute_score)


def test_an_async_compute_score_may_return_more_than_its_score():
    async def compute_score(solution_str, ground_truth, **kwargs):
        is_right = solution_str == ground_truth
        return {"score": 2 * is_right - 1, "acc": is_right, "pred": solution_str}

    results = results_of(compute_score, call=VERL_CALL)
    assert [result.reward for result in results] == [1, -1, -1, 1]
    assert results[0].metrics == {"acc": 0.5}
