import pytest

from lever_grpo import UserError
from lever_grpo.selector.answers import accuracy, normalise_vqa, relevance
from lever_grpo.selector.rewards import REWARDS, compute_reward, needs_probability

RIGHT = {"correct": 1, "accuracy": 0.6, "probability": 0.2, "relevance": 1.0}
WRONG = {"correct": 0, "accuracy": 0.0, "probability": 0.1, "relevance": 0.5}


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("hard_plus_soft", 1.6, 0),
        ("separated", 2.6, 0),
        ("hard_only", 1, 0),
        ("soft_only", 0.6, 0),
        ("hard_plus_gtprob", 1.2, 0.1),
        ("hard_plus_gtprob_plus_rel", 1.2, 0.15),
    ],
)
def test_the_six_modes(name, right, wrong):
    rewards = [compute_reward(REWARDS[name], evidence).reward for evidence in (RIGHT, WRONG)]
    assert rewards == pytest.approx([right, wrong])
    assert needs_probability(REWARDS[name]) == ("gtprob" in name)


def test_each_weight_scales_its_own_term():
    terms = REWARDS["hard_plus_gtprob_plus_rel"](WRONG, soft_weight=0.5, rel_weight=0.3)
    assert terms == pytest.approx({"hard": 0, "probability": 0.05, "relevance": 0.15})
    assert REWARDS["separated"](RIGHT, hard_weight=3) == {"hard": 6, "soft": 0.6}


def test_a_reward_of_none_or_nan_is_not_scored_and_text_is_an_error():
    assert compute_reward(lambda _: None, RIGHT).reward is None
    assert compute_reward(lambda _: float("nan"), RIGHT).reward is None
    with pytest.raises(UserError, match="not a finite number"):
        compute_reward(lambda _: "good", RIGHT)


@pytest.mark.parametrize(("matches", "expected"), [*enumerate([0, 0.3, 0.6, 0.9, 1, 1])])
def test_official_vqa_accuracy(matches, expected):
    answers = ["2 dogs"] * matches + ["cat"] * (10 - matches)
    assert accuracy("The two dogs.", answers) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dont", "don't"),
        ("1,000", "1000"),
        ("2.5", "2.5"),
        ("a T-shirt!", "t shirt"),
        ("none", "0"),
    ],
)
def test_official_vqa_normalisation(text, expected):
    assert normalise_vqa(text) == expected


@pytest.mark.parametrize(
    ("output", "label", "expected"),
    [(' "Card  arrival".', "card arrival", 1), ("C", "C++", 0), ("", "A", 0), ("7", "007", 0)],
)
def test_one_answer_is_a_normalised_exact_match(output, label, expected):
    assert accuracy(output, [label]) == expected


def test_relevance_is_the_better_of_token_and_character_overlap():
    assert relevance("car red", ["blue", "red car"]) == 1
    assert relevance("cats", ["dog", "cat"]) == pytest.approx(6 / 7)
    assert relevance("", ["dog"]) == 0
