"""Evaluation by sampling, named sets, and the training completions."""

import itertools
import json
from statistics import fmean

import pytest

import lever_grpo
from lever_grpo.core.rollouts import RewardResult
from lever_grpo.runs.completions import append_groups, read_groups
from lever_grpo.tasks.sampled_scores import sampled_scores
from tests.support.commands import Run, command, read_lines, refusal


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_pass_at_k_is_the_share_of_all_subsets_with_a_correct_sample(count):
    for outcomes in itertools.product([False, True], repeat=count):
        scores = sampled_scores([RewardResult(2.0 * right, right) for right in outcomes])
        expected = {
            f"pass@{k}": fmean(map(any, itertools.combinations(outcomes, k)))
            for k in {count} | {k for k in (1, 2, 4) if k < count}
        }
        means = {f"avg@{count}": fmean(outcomes), f"reward@{count}": 2 * fmean(outcomes)}
        assert scores == pytest.approx(expected | means)


@pytest.fixture(scope="module")
def settings(chat_task, chat_files):
    """Overrides under which a sample of the untrained model is right about half of the time."""
    return [*chat_task, f"reward.functions=[{chat_files}/own.py:even]", "reward.correct_at=0.6"]


@pytest.fixture(scope="module")
def sets(chat_files, tmp_path_factory):
    """The value of a setting that names two held-out sets."""
    folder, rest = tmp_path_factory.mktemp("sets"), read_lines(chat_files / "rest.jsonl")
    for name, rows in {"small": rest[:3], "large": rest[3:]}.items():
        (folder / f"{name}.json").write_text(json.dumps(rows))
    return f"{{small: {folder}/small.json, large: {folder}/large.json}}"


@pytest.fixture(scope="module")
def sampled(train, settings, sets, chat_files):
    data = (f"data.train={chat_files}/first.jsonl", f"data.val={sets}", f"data.test={sets}")
    steps = ("grpo.max_steps=25", "grpo.eval_every=5", "checkpoint.metric=set/large/avg@4")
    return train(*settings, *data, *steps, "eval.samples=4")


@pytest.mark.slow
def test_sampled_scores_rise_and_choose_the_weights(sampled):
    start, end = (sampled.summary["eval"][entry] for entry in ("start", "grpo"))
    assert 0 < start["avg@4"] < start["pass@2"] < start["pass@4"]
    assert end["avg@4"] > start["avg@4"] + 0.2
    stage = sampled.summary["stages"]["grpo"]
    best = max(stage["validations"], key=lambda x: (x["set/large/avg@4"], x["step"]))
    assert stage["kept_step"] == best["step"]
    for row in read_lines(sampled.path / "predictions" / "grpo.test.jsonl"):
        assert (
            fmean(x["correct"] for x in row["details"]["sampled outputs"]) == row["scores"]["avg@4"]
        )
    page = (sampled.path / "report.html").read_text()
    assert f"<td>{100 * end['avg@4']:.1f} (" in page
    assert "GRPO changed test avg@4" in page


@pytest.mark.slow
def test_each_set_is_capped_and_reported_apart(sampled, tmp_path, capsys):
    scores = sampled.summary["eval"]["grpo"]
    assert [scores[f"{part}examples"] for part in ("set/small/", "set/large/", "")] == [3, 8, 11]
    assert "small, 3 examples" in (sampled.path / "report.html").read_text()
    command(
        "compare",
        sampled.path,
        "--split",
        "test",
        "--set",
        "small",
        "--metric",
        "avg@4",
        "--out",
        tmp_path,
    )
    assert f"avg@4 {100 * scores['set/small/avg@4']:.1f} (" in capsys.readouterr().out
    assert "small, large" in refusal("compare", sampled.path, "--set", "tiny", "--out", tmp_path)


@pytest.mark.slow
def test_sampling_for_evaluation_leaves_training_as_it_was(train, settings):
    steps = (*settings, "grpo.eval_every=1")
    run = train(*steps, "eval.samples=2", "eval.temperature=0.3")
    assert run.untimed_steps() == train(*steps).untimed_steps()


@pytest.mark.slow
def test_evaluate_takes_other_sampling_and_an_untrained_model(
    sampled, settings, sets, chat_files, tmp_path
):
    def scores(*overrides):
        command("evaluate", *overrides, f"hydra.run.dir={tmp_path}", "overwrite=true")
        return [*Run(tmp_path).summary["eval"].values()][-1]

    run = f"run={sampled.path}"
    assert scores(run) == sampled.summary["eval"]["grpo"]
    for narrow in ("sampling.top_k=1", "eval.temperature=1e-4"):
        found = scores(run, narrow, "eval.samples=3", f"data.test={{all: {chat_files}/rest.jsonl}}")
        assert found["set/all/reward@3"] == pytest.approx(found["reward"])
    assert (
        scores(*settings, f"data.test={sets}", "eval.samples=4") == sampled.summary["eval"]["start"]
    )
    assert "unless eval.samples" in refusal("evaluate", run, "eval.samples=0", "sampling.top_p=0.5")


@pytest.mark.slow
def test_a_selector_is_sampled_too(train, text_task):
    run = train(*text_task, "rce.epochs=0", "grpo.max_steps=1", "eval.samples=4")
    scores = run.summary["eval"]
    assert 0 < scores["start"]["avg@4"] < scores["start"]["pass@4"]
    assert "avg@4" not in scores["random"]


@pytest.mark.slow
def test_a_loaded_policy_samples(sampled):
    policy, prompts = lever_grpo.load(sampled.path), ["one", "two"]
    groups = policy.sample(prompts, n=3)
    assert [len(set(group)) for group in groups] == [3, 3]
    assert groups == policy.sample(prompts, n=3) != policy.sample(prompts, n=3, seed=1)
    assert policy.sample(prompts, top_k=1) == [[text] for text in policy.generate(prompts)]
    with pytest.raises(lever_grpo.UserError, match=r"sampling\.temperature"):
        policy.sample(prompts, temprature=1)


@pytest.mark.slow
def test_whole_groups_are_written_down_once_each(train, settings, tmp_path):
    rows = [{"prompt": f"<script>alert({i})</script>"} for i in range(25)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    run = train(*settings, f"data.train={tmp_path}/rows.json", "completions.every_steps=2")
    with (run.path / "completions.jsonl").open("ab") as file:
        file.write('{"step": 4, "prompt": "é'.encode()[:-1])  # as a kill leaves it
    command("train", f"resume={run.path}", "grpo.max_steps=6")
    groups = read_lines(run.path / "completions.jsonl")
    assert [group["step"] for group in groups] == [n for n in (1, 2, 3, 4, 6) for _ in range(4)]
    last = [sample for group in groups[-4:] for sample in group["samples"]]
    assert fmean(x["terms"]["even"] for x in last) == pytest.approx(run.curve("reward/mean")[-1])
    for samples in (group["samples"] for group in groups):
        mean = fmean(sample["reward"] for sample in samples)
        assert all(x["advantage"] * (x["reward"] - mean) >= 0 for x in samples)
    page = (run.path / "report.html").read_text()
    assert page.count(">step 1<") == page.count(">step 6<") == 2
    assert "<script>alert" not in page


def test_the_file_is_thinned_to_its_size_and_keeps_both_ends(tmp_path):
    path = tmp_path / "completions.jsonl"
    for step in range(1, 201):
        append_groups(path, [{"step": step, "prompt": "a" * 500}] * 2, max_mb=0.02)
        assert path.stat().st_size <= 20_000
    steps = [group["step"] for group in read_groups(path)]
    assert steps[::2] == steps[1::2]
    assert (steps[0], steps[-1]) == (1, 200)
