"""A user's loss, advantage, task, callbacks and loggers, with the manual's own examples."""

import csv
import re
import shlex
from statistics import fmean

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lever_grpo
from tests.support.claim_checks import ROOT
from tests.support.commands import read_lines, refusal

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "research.md").read_text()
EXAMPLE = r"(?s)```python\n# (\w+)\.py\n(.*?)```\s*```bash\npython -m lever_grpo.train (.*?)```"
EXAMPLES = {name: (code, line) for name, code, line in re.findall(EXAMPLE, PAGE)}


@pytest.fixture
def example(tmp_path, monkeypatch):
    """A function that writes one of the page's files, and returns the overrides that use it."""
    monkeypatch.chdir(tmp_path)

    def write(name):
        code, line = EXAMPLES[name]
        (tmp_path / f"{name}.py").write_text(code)
        return shlex.split(line.replace("\\\n", ""))

    return write


def test_every_example_of_the_page_is_run_here():
    assert [*EXAMPLES] == ["losses", "advantages", "spelling", "watch"]
    assert PAGE.count("```python") == len(EXAMPLES)


def test_cispo_from_a_file_is_the_built_in_one(train, chat_task, example):
    settings = (*chat_task, "grpo.max_steps=4", "grpo.updates_per_rollout=2", "grpo.lr=0.05")
    own = train(*settings, *example("losses"), "loss.max_ratio=1.05")
    built_in = train(*settings, "loss=cispo", "loss.max_ratio=1.05")
    assert max(built_in.curve("clipped")) > 0.05
    assert own.curve("grad_norm") == pytest.approx(built_in.curve("grad_norm"), rel=1e-4)
    assert own.curve("grad_norm") != pytest.approx(train(*settings).curve("grad_norm"), rel=1e-2)


def test_a_scalar_loss_can_train_the_entropy_of_tied_groups(train, chat_task, chat_files, tmp_path):
    (tmp_path / "sharp.py").write_text("def f(inputs):\n    return inputs.reduce(inputs.entropy)\n")
    tied = (f"reward.functions=[{chat_files}/own.py:one]", "kl=none", "grpo.max_steps=8")
    runs = [
        train(
            *chat_task, *tied, f"loss.name={tmp_path}/sharp.py:f", f"optimizer.micro_batch_size={n}"
        )
        for n in (16, 3)
    ]
    assert runs[0].curve("entropy")[-1] < runs[0].curve("entropy")[0] - 0.01
    assert runs[1].curve("grad_norm")[0] == pytest.approx(runs[0].curve("grad_norm")[0], rel=1e-4)


def test_an_advantage_for_each_token(train, chat_task, example):
    settings = (*chat_task, "sampling.stop=[a,e,o,i,t,s]", "optimizer.micro_batch_size=3")
    centered, overrides = train(*settings, "advantage=centered"), example("advantages")
    flat, decayed = train(*settings, *overrides, "advantage.decay=1"), train(*settings, *overrides)
    assert flat.curve("grad_norm") == pytest.approx(centered.curve("grad_norm"), rel=1e-4)
    first_steps = (read_lines(run.path / "completions.jsonl")[:4] for run in (flat, decayed))
    for whole, less in zip(
        *([x for g in groups for x in g["samples"]] for groups in first_steps), strict=True
    ):
        share = fmean(0.9**n for n in range(whole["length"]))
        assert less["advantage"] == pytest.approx(whole["advantage"] * share, abs=1e-6)
    assert decayed.curve("grad_norm")[0] < 0.95 * flat.curve("grad_norm")[0]


def test_a_task_brings_its_rows_rewards_and_metrics(train, chat_model, example, tmp_path, capsys):
    small = (f"model.name={chat_model}", "grpo.max_steps=2", "sampling.max_new_tokens=6")
    run = train(*example("spelling"), *small, "checkpoint.metric=echoed", "checkpoint.mode=min")
    assert {"echoed", "terms/backwards"} <= set(run.summary["eval"]["grpo"])
    assert "backwards." in read_lines(run.path / "completions.jsonl")[0]["prompt"]
    assert "echoed" in capsys.readouterr().out
    assert "<td>echoed</td>" in (run.path / "report.html").read_text()
    settings = run.path / "export" / "lever_grpo.yaml"
    settings.write_text(settings.read_text().replace("spelling.py", "gone.py"))
    assert len(lever_grpo.load(run.path).generate(["hello"])) == 1


def test_callbacks_see_the_metrics_and_can_log_and_stop(train, chat_task, example):
    never_better = ("+callbacks.stop.min_delta=9", "+callbacks.stop.patience=2")
    settings = (*example("watch"), *never_better, "grpo.max_steps=20", "grpo.eval_every=2")
    run = train(*chat_task, *settings, "sft.max_steps=1")
    assert run.summary["status"] == "finished"
    assert run.summary["stages"]["grpo"]["steps"] == 6
    assert run.summary["stages"]["grpo"]["ended_early"]
    with (run.path / "csv" / "version_0" / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))

    def logged(name):
        return {int(row["step"]): float(row[name]) for row in rows if row[name]}

    assert logged("grad_norm") == {step["step"]: step["grad_norm"] for step in run.steps()}
    assert [*logged("length/longest")] == [1, 2, 3, 4, 5, 6, 7]
    assert [*logged("val/reward")] == [0, 1, 3, 5, 7]
    assert re.search(r"\|\s+sample\s", (run.path / "profile" / "fit-grpo.txt").read_text())
    checkpoint = torch.load(run.path / "checkpoints" / "grpo.pt", weights_only=True)
    assert [state.get("wait_count") for state in checkpoint["callbacks"].values()] == [None, 2]


def test_tensorboard_gets_both_stages_on_one_axis(train, chat_task):
    run = train(*chat_task, "logger=tensorboard", "sft.max_steps=2")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("grad_norm")
    expected = {step["step"]: step["grad_norm"] for step in run.steps()}
    assert {event.step: event.value for event in events} == pytest.approx(expected)


LOSS, ADVANTAGE = "loss.name=FILE:f", "advantage.name=FILE:f"
TASK = "data.kind=FILE:f data.train=null"
ROWS = "class f:\n  def rows(self): return "


@pytest.mark.parametrize(
    ("settings", "code", "cause"),
    [
        (LOSS, "def f(x): return x.logprobs", r"The loss \S+ raised AttributeError.*own\d*.py:1"),
        (LOSS, "def f(x): return x.log_probs.sum(-1)", r"returned the shape \[16\]"),
        (LOSS, "def f(x): return x.log_probs.detach()", "has no gradient"),
        (LOSS, "def f(x): return x.log_probs / 0", "NaN or infinity"),
        (LOSS, "def f(x): pass", "returned a NoneType"),
        (LOSS, "def f(x, margin): pass", "settings under loss.*margin"),
        (ADVANTAGE, "def f(rewards): return 1 / 0", "The advantage .* ZeroDivisionError"),
        (ADVANTAGE, "def f(rewards): return rewards[1:]", r"shape \[3\], not \[4\]"),
        (ADVANTAGE, "def f(rewards): return rewards / 0", "NaN or infinity"),
        (ADVANTAGE, "def f(rollouts): return rollouts.actions.T", r"not \[16\] or \[16, 8\]"),
        (TASK, ROWS + "{}['x']", "The task .* KeyError"),
        (TASK, ROWS + "{'dev': []}", "gave the splits"),
        (TASK, ROWS + "[{'prompt': 'a'}, 3]", "train data, row 2: a row must be a dict"),
        ("data.kind=FILE:f", "class f:\n  def metrics(self, rows): return {'a': None}", "metric a"),
        ("+callbacks.a._target_=FILE:f", "class f: pass", "instance of .* Callback"),
        ("+loggers.a._target_=FILE:f", "def f(path): pass", r"loggers\.a.*path"),
    ],
)
def test_a_faulty_part_is_named_before_any_step(chat_task, tmp_path, settings, code, cause):
    (file := tmp_path / "own.py").write_text(code)
    overrides = (*settings.replace("FILE", str(file)).split(), f"hydra.run.dir={tmp_path}/run")
    assert re.search(cause, refusal("train", *chat_task, *overrides, "logger=none"))
    assert not (tmp_path / "run" / "checkpoints").exists()
