import pytest

pytestmark = pytest.mark.slow


def accuracies(run):
    return {entry: scores["accuracy"] for entry, scores in run.summary["eval"].items()}


def test_rce_and_then_grpo_beat_the_baselines(finished):
    accuracy = accuracies(finished)
    assert accuracy["start"] == accuracy["similarity"] < 0.5
    assert accuracy["start"] < accuracy["pretrain"] < accuracy["grpo"]
    assert accuracy["grpo"] > 0.8


def test_online_reward_rises_without_pretraining(train, text_task):
    run = train(*text_task, "rce.epochs=0", "grpo.mode=online", "grpo.lr=5e-3", "grpo.epochs=6")
    rewards = run.curve("reward/mean")
    assert sum(rewards[-6:]) / 6 > sum(rewards[:6]) / 6 + 0.4
    assert accuracies(run)["grpo"] > accuracies(run)["start"] + 0.3
    assert "pretrain" not in run.summary["eval"]


@pytest.mark.parametrize("advantage", ["zscore", "rank", "centered", "rloo"])
def test_expected_reward_rises_on_lever_plus_files(train, stored_task, advantage):
    run = train(*stored_task, f"advantage={advantage}", "rce.epochs=0", "grpo.lr=1e-3")
    scores = run.summary["eval"]
    first, last = ([x["reward/expected"] for x in run.steps() if x["epoch"] == e] for e in (0, 4))
    assert scores["grpo"]["reward"] > scores["start"]["reward"] + 0.05
    assert sum(last[:4]) > sum(first[:4])  # the fifth batch holds one query
    assert "expected stored reward" in run.summary["scored_by"]


def test_validation_keeps_the_start_when_grpo_only_harms(train, stored_task, tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "def backwards(rewards):\n    return rewards.mean() - rewards\n"
    )
    custom = ("advantage=centered", f"advantage.name={tmp_path}/own.py:backwards")
    run = train(*stored_task, *custom, "rce.epochs=0", "grpo.lr=1e-3", "grpo.eval_every=10")
    assert run.summary["stages"]["grpo"]["kept_step"] == 0
    assert run.summary["eval"]["grpo"] == run.summary["eval"]["start"]
    assert not run.exported["to_text.weight"].any()
    assert "preferred the weights from before GRPO" in capsys.readouterr().out
