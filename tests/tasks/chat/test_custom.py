import pytest

from lever_grpo.tasks.custom import exact_match, word_overlap


def test_a_wordy_right_answer_earns_something_before_it_is_exact():
    replies, answers = ["Red.", "The car is red.", "Blue", "Red"], ["red", "red", "red", None]
    assert exact_match(replies, answers) == [1, 0, 0, None]
    assert word_overlap(replies, answers) == [1, pytest.approx(0.4), 0, None]
