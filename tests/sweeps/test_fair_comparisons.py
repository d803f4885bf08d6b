"""Effects of factors, tuning, equal cost, and any metric, for runs whose scores are planted."""

import pytest

from lever_grpo.core.rollouts import Prediction
from lever_grpo.tasks.fairness_hallucination import bias
from tests.support.commands import refusal
from tests.support.planted_runs import write_arm
from tests.support.sweeps import compare, read

pytestmark = pytest.mark.slow


def write_grid(folder, scores, val_bonuses=None):
    """Write three seeds of each advantage at each rate. `scores` is [advantage][rate]."""
    for i, (advantage, by_rate) in enumerate(zip(("zscore", "rank"), scores, strict=True)):
        for j, (rate, score) in enumerate(zip(("1e-6", "1e-5", "1e-4"), by_rate, strict=False)):
            overrides = f"advantage={advantage}", f"grpo.lr={rate}", "checkpoint.metric=last"
            bonus = (val_bonuses or {}).get((i, j), 0)
            write_arm(folder, None, [score] * 3, *overrides, val_bonus=bonus, folder_name=f"{i}{j}")


def headline(folder):
    return (folder / "comparison.md").read_text().splitlines()[0]


def test_the_headline_names_the_factor_that_mattered(tmp_path):
    write_grid(tmp_path, [[60, 66], [60.25, 66]])
    compare(tmp_path)
    assert headline(tmp_path).startswith("**The learning rate (grpo.lr) mattered: 1e-05 is better")
    assert "advantage did not matter, within 1.5 points" in headline(tmp_path)
    advantage, rate = read(tmp_path / "comparison_effects.csv")
    assert [*rate] == ["factor", "level", "difference", "low", "high", "answer"]
    assert (rate["factor"], rate["level"], rate["answer"]) == ("grpo.lr", "1e-05", "better")
    assert [float(x["difference"]) for x in (advantage, rate)] == [0.125, 5.875]
    assert "66.0" in (tmp_path / "comparison_factors.svg").read_text()


def test_an_interaction_is_reported(tmp_path):
    write_grid(tmp_path, [[60, 70], [70, 60]])
    compare(tmp_path)
    interaction = read(tmp_path / "comparison_effects.csv")[-1]
    assert (interaction["factor"], float(interaction["difference"])) == ("advantage:grpo.lr", -20)
    assert "advantage and grpo.lr interact." in headline(tmp_path)


def test_a_lost_run_or_a_gap_in_the_grid_claims_no_effect(tmp_path):
    write_grid(tmp_path / "gap", [[60, 70], [60]])
    compare(tmp_path / "gap")
    assert read(tmp_path / "gap" / "comparison_effects.csv") == []
    assert "no complete grid" in (tmp_path / "gap" / "comparison.html").read_text()
    overrides = "advantage=rank", "grpo.lr=1e-5", "checkpoint.metric=last"
    write_arm(tmp_path / "gap", None, [70, 70, None], *overrides)
    compare(tmp_path / "gap")
    assert read(tmp_path / "gap" / "comparison_effects.csv")[1]["answer"] == "unresolved"


def test_each_arm_is_compared_at_the_rate_that_validation_chose(tmp_path):
    write_grid(tmp_path, [[50, 70, 72], [50, 55, 70]], val_bonuses={(0, 1): 5})
    zscore, rank = compare(tmp_path, "--tune", "grpo.lr").values()
    assert (zscore["arm"], zscore["tuned"], zscore["split"]) == (
        "advantage=zscore",
        "grpo.lr=1e-05",
        "test",
    )
    assert (rank["tuned"], float(rank["difference"])) == ("grpo.lr=0.0001", 0)
    page = (tmp_path / "comparison.html").read_text()
    assert "For advantage=rank, the best grpo.lr is the highest that was tried" in page
    assert "For advantage=zscore" not in page
    compare(tmp_path, "--tune", "grpo.lr", "--rename", "advantage=rank", "Rank")
    assert "For Rank, the best" in (tmp_path / "comparison.tex").read_text()
    assert "can't also judge" in refusal("compare", tmp_path, "--tune", "grpo.lr", "--split", "val")
    assert "the same in every run" in refusal("compare", tmp_path, "--tune", "kl.beta")


@pytest.mark.parametrize("has_rows", [True, False])
def test_a_gain_that_was_only_more_tokens_is_gone_at_equal_tokens(tmp_path, has_rows):
    write_arm(tmp_path, "base", [50] * 3)
    write_arm(tmp_path, "costly", [80] * 3, cost=4)
    for path in () if has_rows else tmp_path.glob("*/predictions/steps/*"):
        path.unlink()  # as an earlier release left its runs
    assert compare(tmp_path)["costly"]["reading"] == "better"
    assert "costly sampled 4.0 times" in (tmp_path / "comparison.md").read_text()
    costly = compare(tmp_path, "--at", "tokens")["costly"]
    assert (float(costly["mean"]), costly["split"]) == (pytest.approx(50), "val")
    assert "judged at 20,000 tokens" in headline(tmp_path)
    assert ("allow for seeds alone" in (tmp_path / "comparison.md").read_text()) != has_rows
    assert compare(tmp_path, "--at", "samples")["costly"]["reading"] == "better"


def mixed(accuracy):
    """Return rows of two tasks: `a` has this accuracy, and BBQ's wrong answers are all biased."""
    rows = []
    for i in range(400):
        is_right = i % 200 < 2 * (accuracy if i < 200 else 100 - accuracy / 2)
        details = {"category": "Age", "context_condition": "ambig", "label": 0, "unknown": 0}
        details |= {"biased": 1, "choice": 0 if is_right else 1}
        scores = {"accuracy": float(is_right), "truncated": float(not is_right)}
        rows.append(
            Prediction(i, "a" if i < 200 else "bbq", [], scores, details if i >= 200 else {})
        )
    return rows


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    for arm, accuracy in {"base": 20, "new": 60}.items():
        write_arm(folder, arm, [accuracy] * 3, "experiment=fairness_hallucination", scored=mixed)
    return folder


@pytest.mark.parametrize(
    ("options", "difference", "answer"),
    [
        ("--task a", 40, "better"),
        ("--metric task/bbq/accuracy", -20, "worse"),
        ("--metric truncated --task a", -0.4, "better"),
        ("--metric truncated --task a --mode max", -0.4, "worse"),
        ("--metric bbq/ambig/accuracy", -20, "worse"),
        ("--metric own", 4, "better"),
    ],
)
def test_any_metric_of_any_task_has_its_own_direction(mix, options, difference, answer):
    new = compare(mix, *options.split())["new"]
    assert (float(new["difference"]), new["reading"]) == (pytest.approx(difference), answer)


def test_bias_has_an_interval_over_examples_and_is_plotted_against_accuracy(mix):
    new = compare(mix, "--metric", "bbq/ambig/bias", "--against", "task/a/accuracy")["new"]
    assert float(new["mean"]) == pytest.approx(bias.metrics(mixed(60))["bbq/ambig/bias"])
    assert new["reading"] == "worse"
    assert 2 < float(new["high"]) - float(new["mean"]) < 10
    assert "accuracy on a" in (mix / "comparison_trade_off.svg").read_text()
    compare(mix)
    assert not (mix / "comparison_trade_off.svg").exists()
    assert "The runs have a, bbq" in refusal("compare", mix, "--task", "b")


def test_a_metric_of_all_rows_is_not_passed_off_as_one_tasks(mix):
    assert "no held-out scores of own" in refusal("compare", mix, "--metric", "own", "--task", "a")
