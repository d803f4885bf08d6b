"""Faults that are planted in a real run's data, rewards or settings."""

import json

import pytest

import lever_grpo
from lever_grpo.training import plan
from tests.support import planted
from tests.support.commands import Run, command

pytestmark = pytest.mark.slow


@pytest.fixture
def paid(chat_task, chat_files):
    def overrides(*names):
        functions = ",".join(f"{chat_files}/own.py:{name}" for name in names)
        return [*chat_task, f"reward.functions=[{functions}]", "grpo.prompts_per_step=16"]

    return overrides


def test_the_run_that_would_not_learn_is_stopped_before_any_training(stopped, train, tmp_path):
    stalled = planted.write_stalled_file(tmp_path)
    run = stopped("dead_groups", *stalled, "reward=hard_plus_soft")
    message = run.findings()["dead_groups"]
    assert "of the 544 stored groups" in message
    assert "of 4,352 samples are correct" in message
    assert not (run.path / "metrics.jsonl").exists()
    advice = message.split()[-1]
    assert not train(*stalled, advice, "rce.epochs=0", "grpo.max_steps=1").findings("stop")


def test_few_live_groups_get_a_warning(train, tmp_path):
    few = planted.write_stalled_file(tmp_path, correct=10, queries=100)
    run = train(*few, "reward=hard_plus_soft", "rce.epochs=0", "grpo.max_steps=1")
    assert "all wrong" in run.findings("warn")["dead_groups"]


def test_a_run_is_stopped_only_when_under_1_percent_of_groups_can_be_live(stopped, paid, capsys):
    large = ("grpo.prompts_per_step=104", "grpo.group_size=2", "sampling.max_new_tokens=2")
    run = stopped("dead_groups", *paid("zero"), *large, "grpo.max_steps=7")
    assert len(run.steps()) == 5  # 459 tied groups leave that share one chance in a hundred
    output = capsys.readouterr().err
    assert "WARN dead_groups: Only 0 of the last 104 groups" in output
    assert "STOP dead_groups: None of the run's 520 groups" in output
    command("train", f"resume={run.path}", "doctor.on_fault=warn")
    assert (run.summary["status"], len(run.steps())) == ("finished", 7)
    assert "dead_groups" in run.findings("stop")


def test_one_live_group_rules_out_a_stop_even_after_a_resume(train, paid):
    large = ("grpo.prompts_per_step=100", "grpo.group_size=2", "sampling.max_new_tokens=2")
    run = train(*paid("only_at_first"), *large, "grpo.max_steps=2")
    command("train", f"resume={run.path}", "grpo.max_steps=8")
    assert run.curve("groups/live")[1:] == [0] * 7
    assert "dead_groups" in run.findings("warn")


def test_a_warning_of_tied_groups_is_withdrawn_once_they_come_alive(train, paid, capsys):
    run = train(*paid("only_later"), "grpo.max_steps=5")
    assert "WARN dead_groups" in capsys.readouterr().err
    assert "dead_groups" not in run.findings()
    assert "dead_groups" in [warning["code"] for warning in run.summary["withdrawn"]]
    assert "dead_groups was withdrawn" in (run.path / "report.html").read_text()


def test_a_stopped_run_exports_its_best_weights(stopped, train, paid):
    last = "checkpoint.metric=last"
    whole = train(*paid("even"), "lora.r=0", "grpo.max_steps=3", last)
    failing = (*paid("even_then_down"), "lora.r=0", "grpo.eval_every=3", "grpo.max_steps=9")
    run = stopped("reward_failures", *failing, last, "doctor.window=16")
    assert (len(run.steps()), run.summary["stages"]["grpo"]["kept_step"]) == (4, 3)
    assert all(weight.equal(whole.exported[name]) for name, weight in run.exported.items())
    assert lever_grpo.load(run.path).generate(["get"])


def test_a_constant_reward_is_not_taken_for_a_solved_task(stopped, paid):
    assert "so does nonsense" in stopped("dead_groups", *paid("one")).findings()["dead_groups"]


def test_identical_samples_are_told_apart(train, paid):
    findings = train(*paid("exact"), "sampling.top_p=0.001").findings("warn")
    assert "16 identical samples" in findings["dead_groups"]
    assert "100% of the last 16 groups all samples are the same" in findings["entropy_collapse"]


def test_a_task_missing_from_the_batches(stopped, chat_task, monkeypatch):
    draw = plan._epoch_positions
    monkeypatch.setattr(
        plan, "_epoch_positions", lambda allowed, _, rng: draw({"a": allowed["a"]}, {"a": 4}, rng)
    )
    run = stopped("task_missing", *chat_task, "data.task_column=kind")
    assert "By task: a 8, b 0" in run.findings()["task_missing"]


def test_rewards_that_stop_coming(stopped, paid):
    run = stopped("reward_failures", *paid("mostly_down"), "grpo.max_steps=9")
    assert "48 of the last 48 groups were not scored" in run.findings()["reward_failures"]


def test_a_judge_that_is_down(stopped, chat_task, server):
    server.interfere = lambda request: (500, "{}")
    judge = ("reward.functions=[judge]", "judge.name=x", f"judge.base_url={server.url}")
    stopped("reward_failures", *chat_task, *judge, "judge.retries=0")


@pytest.mark.parametrize(
    ("weights", "idle"), [("1,1,0", ["zero"]), ("1e-5,0,0", []), ("1e-5,0,1", ["letters"])]
)
def test_a_term_that_is_constant_or_vanishingly_small(train, paid, weights, idle):
    run = train(*paid("letters", "zero", "by_split"), f"reward.weights=[{weights}]")
    assert [x["topic"] for x in run.summary["findings"] if x["code"] == "reward_failures"] == idle


def test_the_third_non_finite_step_stops_the_run(stopped, stored_task, tmp_path):
    custom = (planted.infinite_slope(tmp_path),)
    run = stopped("diverged", *stored_task, *custom, "rce.epochs=0")
    assert len(run.steps()) == 3
    assert run.last_weights().isfinite().all()


def test_a_runaway_policy(train, stored_task):
    run = train(*stored_task, "rce.epochs=0", "grpo.lr=1", "clip.low=0.01", "doctor.clipped=0.3")
    assert "KL from the reference" in run.findings("warn")["diverged"]
    assert "ratios are clipped" in run.findings("warn")["diverged"]


def test_a_kl_term_that_drowns_the_reward(train, stored_task, chat_task):
    for task in ([*stored_task, "rce.epochs=0", "grpo.lr=1e-3"], [*chat_task, "grpo.max_steps=5"]):
        assert "kl_dominates" in train(*task, "kl.beta=100").findings("warn")
        assert "kl_dominates" not in train(*task).findings()


def test_training_that_changes_no_decision(train, stored_task):
    run = train(*stored_task, "rce.epochs=0", "grpo.lr=1e-8")
    assert "0.0% of 12 greedy validation outputs" in run.findings("warn")["policy_static"]


def test_answers_that_never_end(train, paid):
    message = train(*paid("letters"), "sampling.max_new_tokens=2").findings("warn")["truncated"]
    assert "were cut off at 2 tokens" in message
    assert "median target has" in message


def test_training_reward_up_while_validation_falls(train, paid, chat_files):
    files = [
        f"data.{k}={chat_files}/{v}.jsonl" for k, v in {"train": "first", "val": "rest"}.items()
    ]
    run = train(*paid("by_split"), *files, "data.max_val=40", "grpo.max_steps=12", "grpo.lr=0.03")
    assert "since step 0" in run.findings("warn")["overfitting"]


def test_a_reward_that_rises_while_a_metric_falls(train, paid, capsys):
    settings = (*paid("even", "odd"), "data.max_val=24", "data.max_test=24", "grpo.max_steps=12")
    run = train(*settings, "reward.weights=[1,0]", "grpo.lr=0.03")
    assert "odd has fallen" in run.findings("warn")["reward_hacking"]
    assert "more than noise, but the reward was gamed" in capsys.readouterr().out
    assert '<h1 class="bad">The reward was gamed' in (run.path / "report.html").read_text()


def test_test_rows_in_the_training_data(train, chat_task, chat_files, text_task, tmp_path):
    run = train(*chat_task, f"data.test={chat_files}/rest.jsonl", "grpo.max_steps=0")
    assert "Dropped 40 training rows" in run.findings("warn")["data_leak"]
    test = planted.write_csv(tmp_path / "test.csv", planted.labelled_rows()[:5])
    run = train(*text_task, f"data.test={test}", "rce.epochs=0", "grpo.epochs=0")
    assert "Dropped 5 training rows" in run.findings("warn")["data_leak"]


def test_a_stopped_job_does_not_end_a_multirun(tmp_path):
    stalled = (*planted.write_stalled_file(tmp_path, 1, 100), "rce.epochs=0", "grpo.max_steps=1")
    arms = ("reward=hard_only,hard_plus_gtprob", "logger=none", f"hydra.sweep.dir={tmp_path}/sweep")
    with pytest.raises(SystemExit) as stop:
        command("train", "--multirun", *stalled, *arms)
    assert stop.value.code == 3
    assert [Run(tmp_path / "sweep" / n).summary["status"] for n in "01"] == ["stopped", "finished"]


def test_entropy_that_rises_is_named_and_the_advice_cures_it(train, paid, chat_task):
    taught = train(
        *chat_task, "lora.r=0", "sft.max_steps=40", "grpo.max_steps=0", "checkpoint.metric=last"
    )
    settings = [
        *paid("letters"),
        f"model.name={taught.path}/export",
        "lora.r=0",
        "grpo.max_steps=12",
    ]
    run = train(*settings, "grpo.entropy_coef=2")
    advice = run.findings("warn")["entropy_rising"].split()[-1].rstrip(".")
    cured = train(*settings, advice, "grpo.lr=1e-3")
    assert "entropy_rising" not in cured.findings()
    assert cured.curve("entropy")[-1] < run.curve("entropy")[-1] - 1


@pytest.mark.parametrize("thought", ["", "<think>so</think>"])
def test_targets_without_the_thought_that_is_paid_for_are_named(
    train, chat_task, tmp_path, thought
):
    rows = [
        {"prompt": text, "completion": f"{thought}<answer>{label}</answer>"}
        for text, label in planted.labelled_rows()
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    reward = "reward.functions=[lever_grpo.tasks.video_qa.rewards:think_format]"
    settings = f"data.train={tmp_path}/rows.json", "sft.max_steps=1", "grpo.max_steps=1"
    message = train(*chat_task, reward, *settings).findings().get("targets_unrewarded", "")
    assert ("gives an SFT target 0.3, and 1 with" in message) == (not thought)


@pytest.mark.parametrize(("weight", "is_named"), [(2, True), (0.5, False)])
def test_a_term_that_turns_the_order_round_is_named(train, paid, weight, is_named):
    run = train(*paid("even", "odd"), f"reward.weights=[1,{weight}]")
    assert ("reward_misordered" in run.findings()) == is_named


def test_a_frozen_backbone_is_named_whatever_the_rate_and_the_advice_cures_it(train, stored_task):
    settings = [*stored_task, "rce.epochs=0", "grpo.epochs=15", "grpo.lr=3e-3"]
    frozen = train(*settings, "selector.freeze_backbone=true")
    assert "Frozen: its three projections" in frozen.summary["stages"]["grpo"]["trained"]
    cured = train(*settings, frozen.findings()["frozen_backbone"].split()[-1].rstrip("."))
    assert not cured.findings()
    assert cured.summary["eval"]["grpo"]["reward"] > frozen.summary["eval"]["grpo"]["reward"] + 0.1
