"""Every recipe grades a number by its value, and an unscored row never raises an accuracy."""

import pytest

from lever_grpo import rewards
from lever_grpo.core.estimates import summarise
from lever_grpo.core.rollouts import Prediction, RewardResult
from lever_grpo.data.rows import Row
from lever_grpo.data.splits import make_splits
from lever_grpo.selector.answers import accuracy
from lever_grpo.tasks.sampled_scores import sampled_scores
from tests.support.commands import data_settings

GRADERS = {
    "exact_match": lambda reply, truth: rewards.exact_match([reply], answer=[truth])[0],
    "word_overlap": lambda reply, truth: rewards.word_overlap([reply], answer=[truth])[0],
    "math_answer": lambda reply, truth: rewards.math_answer([reply], answer=[truth])[0],
    "menu_accuracy": lambda reply, truth: rewards.menu_accuracy(
        [f"<answer>{reply}</answer>"], answer=[f"<answer>{truth}</answer>"]
    )[0],
    "selector": lambda reply, truth: accuracy(reply, [truth]),
}


@pytest.mark.parametrize("grader", GRADERS)
@pytest.mark.parametrize(
    ("reply", "truth", "score"),
    [
        ("1,000", "1000", 1),
        ("4", "4.0", 1),
        ("0.5", "1/2", 1),
        ("0.00002", "2e-05", 1),
        ("5", "-5", 0),
        ("1.5", "5.1", 0),
        ("2", "2e-05", 0),
        ("0.0000001", "0.0000003", 0),
    ],
)
def test_numbers_are_compared_with_their_sign_and_size(grader, reply, truth, score):
    assert GRADERS[grader](reply, truth) == score


@pytest.mark.parametrize(
    ("truth", "score"),
    [
        (["Rome", "Paris"], 1),
        ({"text": ["Paris"], "answer_start": [3]}, 1),
        ("<think>Hm.</think>Paris", 1),
        (["Rome"], 0),
        (float("nan"), None),
        ("", None),
    ],
)
def test_a_cell_may_accept_several_answers_or_none(truth, score):
    assert GRADERS["exact_match"]("Paris", truth) == score


def test_vqa_normalises_only_where_the_answers_differ():
    assert accuracy("two", ["2"] * 10) == 0
    assert accuracy("two", ["2"] * 9 + ["3"]) == 1
    assert accuracy("3", ["2"] * 8 + ["3"] * 2) == pytest.approx(0.6)


def test_an_unscored_row_or_sample_counts_as_wrong():
    scores = [{"accuracy": 1.0, "reward": 2.0}, {}, {}, {}]
    rows = [Prediction(i, "main", [], each, {}) for i, each in enumerate(scores)]
    assert (summarise(rows)["accuracy"], summarise(rows)["reward"]) == (0.25, 2)
    samples = [RewardResult(1.0, correct=True), RewardResult(None)]
    assert sampled_scores(samples)["avg@2"] == 0.5


def test_a_given_test_split_is_scored_whole_and_one_that_is_split_off_is_capped():
    train, test = ([Row(f"{name} {i}", ("a",)) for i in range(3000)] for name in "ab")
    assert len(make_splits(train, None, test, data_settings()).test) == 3000
    assert len(make_splits(train, None, test, data_settings(max_test=7)).test) == 7
    assert len(make_splits(train, None, None, data_settings()).test) == 500
