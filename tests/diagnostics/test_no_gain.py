"""The reason that a run gives when GRPO shows no gain."""

import pytest

from lever_grpo.core.rollouts import Prediction
from lever_grpo.diagnostics.no_gain import explain_no_gain
from lever_grpo.runs.results import Results

FLAT, RISING = [0.5, 0.52, 0.48, 0.5] * 5, [0.3 + step / 50 for step in range(20)]


def results(before, after):
    """Return results in which the first of 100 test examples are right."""
    test = {
        entry: [Prediction(i, "", [], {"accuracy": float(i < right)}, {}) for i in range(100)]
        for entry, right in (("start", before), ("grpo", after))
    }
    return Results(test=test, stages={"grpo": {"kept_step": 20}})


def steps(rewards, **metrics):
    usual = {"stage": "grpo", "online": 1, "groups/live": 0.8, "reward/correct": 0.5}
    return [usual | {"reward/mean": reward} | metrics for reward in rewards]


@pytest.mark.parametrize(
    ("after", "logged", "code"),
    [
        (80, steps(FLAT), None),
        (50, steps(FLAT), "not_learning"),
        (50, steps(RISING), "no_transfer"),
        (53, steps(RISING), "too_few_test_rows"),
        (50, steps(FLAT, **{"groups/live": 0.1}), "dead_groups"),
        (50, steps(FLAT, **{"reward/correct": 0.97, "groups/live": 0.1}), "nothing_to_learn"),
        (
            50,
            steps(FLAT, online=0, **{"reward/expected": 0.98, "reward/best": 1}),
            "nothing_to_learn",
        ),
        (50, steps(FLAT, online=0, **{"reward/expected": 0.7, "reward/best": 1}), "not_learning"),
        (50, steps(FLAT, online=0, **{"reward/expected": 0.96, "reward/best": 1}), "not_learning"),
        (50, steps(FLAT, **{"reward/correct": 0.91}), "not_learning"),
    ],
)
def test_each_cause_is_told_from_the_others(after, logged, code):
    assert [x.code for x in explain_no_gain(results(50, after), logged)] == [code] * bool(code)


@pytest.mark.slow
def test_the_report_and_the_terminal_give_the_reason(train, chat_task, capsys):
    run = train(*chat_task, "grpo.lr=1e-7", "grpo.max_steps=6")
    assert run.summary["no_gain"][0]["code"] == "not_learning"
    assert "steps were too small" in run.summary["no_gain"][0]["cause"]
    assert "Why there is no gain: not_learning" in (run.path / "report.html").read_text()
    assert "Why GRPO shows no gain in reward (not_learning)" in capsys.readouterr().out
