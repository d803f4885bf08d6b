"""`lever_grpo.fit` against the command, and with the objects that people give it."""

import csv
import pickle
import re
import runpy
import subprocess
import sys

import datasets
import hydra
import pytest
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LearningRateMonitor

import lever_grpo
from lever_grpo import rewards
from tests.support import planted, vision
from tests.support.claim_checks import ROOT
from tests.support.commands import Run, command, finish, read_lines, refusal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rows(chat_files):
    return read_lines(chat_files / "rows.jsonl")


@pytest.fixture(scope="module")
def letters(chat_files):
    return runpy.run_path(str(chat_files / "own.py"))["letters"]


@pytest.fixture(scope="module")
def settings(chat_task):
    """The planted task's overrides, without its rows and its reward."""
    given = ("data.train=", "reward.functions=", "experiment=")
    return [*(text for text in chat_task if not text.startswith(given)), "logger=none"]


@pytest.fixture
def fit(settings, rows, letters, tmp_path):
    def fit(*overrides, **arguments):
        usual = {"train_dataset": rows, "reward_funcs": [letters], "output_dir": tmp_path / "run"}
        return lever_grpo.fit([*settings, *overrides], **usual | arguments)

    return fit


def adapter(folder):
    return (folder / "export" / "adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda rows: datasets.Dataset.from_list(rows * 2).select(range(len(rows))).shuffle(1),
        lambda rows: datasets.Dataset.from_list(rows).with_format("numpy", columns=["answer"]),
    ],
)
def test_it_exports_what_the_command_does(fit, train, chat_task, rows, convert):
    run = fit("checkpoint.metric=last", train_dataset=convert(rows))
    by_command = train(*chat_task, "checkpoint.metric=last")
    assert adapter(run.folder) == adapter(by_command.path)
    # An object is known by its bytecode and a file's function by its text.
    assert run.summary | {"identity": None} == by_command.summary | {"identity": None}
    assert run.summary["identity"]["test"] == by_command.summary["identity"]["test"]
    assert len(run.load().generate(["hello"])) == 1


def test_a_run_evaluates_again_with_its_objects(fit):
    run = fit("checkpoint.metric=last")
    scores = run.evaluate(["step=3", "eval.samples=2"])["eval"]["grpo"]
    assert scores.items() > run.summary["eval"]["grpo"].items()
    assert "avg@2" in scores


def test_lightnings_monitor_logs_each_steps_own_rate(fit):
    run = fit("logger=csv", "lr=cosine", callbacks=[LearningRateMonitor("step")])
    rows = csv.DictReader((run.folder / "csv/version_0/metrics.csv").read_text().splitlines())
    logged = {int(row["step"]): float(row["lr-AdamW"]) for row in rows if row["lr-AdamW"]}
    assert logged == pytest.approx({1: 0.01, 2: 0.0075, 3: 0.0025})


def test_it_resumes_with_the_same_objects_and_no_others(fit, rows, letters, tmp_path):
    class Counting(Callback):
        def __init__(self):
            self.steps = []

        def on_train_batch_end(self, trainer, *_):
            self.steps.append(trainer.global_step)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    whole = fit("grpo.max_steps=5", "checkpoint.metric=last", output_dir=tmp_path / "whole")
    part = fit("checkpoint.metric=last", callbacks=[Counting()])
    again, objects = [f"resume={part.folder}", "grpo.max_steps=5"], {"reward_funcs": [letters]}
    with pytest.raises(lever_grpo.UserError, match="Choose another output_dir"):
        fit()
    with pytest.raises(lever_grpo.UserError, match="data has changed"):
        lever_grpo.fit(again, train_dataset=rows[1:], **objects)
    assert "got train_dataset from lever_grpo.fit" in refusal("train", *again)
    run = lever_grpo.fit(again, train_dataset=rows, callbacks=[counting := Counting()], **objects)
    assert adapter(run.folder) == adapter(whole.folder)
    assert counting.steps == [1, 2, 3, 4, 5]


def test_closures_and_importable_functions_get_their_own_names(fit, chat_files, tmp_path):
    functions = [
        lambda completion_ids, n=n, **_: [x[0] % n for x in completion_ids] for n in (2, 3)
    ]
    run = fit(reward_funcs=[*functions, rewards.word_overlap])
    assert {"terms/lambda", "terms/lambda_2", "terms/word_overlap"} <= set(
        run.summary["eval"]["grpo"]
    )
    run = fit("overwrite=true", reward_funcs=rewards.word_overlap)
    test = f"data.test={chat_files}/rest.jsonl"
    command("evaluate", f"run={run.folder}", test, f"hydra.run.dir={tmp_path}/scores")
    assert "terms/word_overlap" in Run(tmp_path / "scores").summary["eval"]["grpo"]


def test_a_stop_raises_and_leaves_its_report(fit, tmp_path):
    with pytest.raises(lever_grpo.Stopped, match="diverged"):
        fit(planted.infinite_slope(tmp_path))
    assert "diverged" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(
    ("override", "arguments", "cause"),
    [
        ("grpo.lrr=1", {}, "Did you mean grpo.lr"),
        ("method=ppo", {}, "method=ppo is not one of"),
        ("data.train=a.csv", {}, "set twice"),
        ("loss=dapo", {}, "There is method=dapo"),
        ("model=/a/b", {}, "model=/a/b is not one of.*model.name=/a/b"),
        ("logger=[csv,tensorboard]", {}, "takes one option"),
        ("resume=true", {}, "true is not a run folder"),
        ("init_from=a/checkpoints/grpo-4.pt", {}, "init_from=a step=4"),
        ("seed=0", {"callbacks": [LearningRateMonitor()]}, "no logger"),
        ("sweep=lr", {}, "one run"),
        ("seed=0", {"train_dataset": []}, "train_dataset: there are no rows"),
        ("seed=0", {"train_dataset": [{"words": "a"}]}, "train_dataset, row 1: there is no input"),
        ("seed=0", {"eval_dataset": [{"prompt": "a"}, {"prompt": None}]}, "eval_dataset, row 2"),
        ("seed=0", {"train_dataset": datasets.DatasetDict()}, "one of its splits"),
        ("seed=0", {"reward_funcs": [3]}, "holds a int"),
        ("seed=0", {"callbacks": [Callback]}, "an instance of"),
    ],
)
def test_a_mistake_raises(fit, override, arguments, cause):
    with pytest.raises(lever_grpo.UserError, match=cause):
        fit(override, **arguments)


def test_a_data_sets_images_arrive_inside_another_hydra_app(fit, qwen_vl, tmp_path):
    table = [{"prompt": f"what is {i}?", "image": vision.noise(i)} for i in range(12)]

    def width(image, completion_ids, **_):
        assert {picture.size for picture in image} == {(56, 56)}
        return [ids[0] % 2 for ids in completion_ids]

    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        run = fit(
            f"model.name={qwen_vl}",
            train_dataset=datasets.Dataset.from_list(table),
            reward_funcs=width,
        )
        assert hydra.compose(overrides=["+theirs=1"]) == {"theirs": 1}
    assert run.load(step="last").processor is not None


def test_under_torchrun_it_takes_one_processs_steps_twice(fit, settings, chat_files, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import json, runpy, lever_grpo
rows = [json.loads(line) for line in open("{chat_files}/rows.jsonl")]
letters = runpy.run_path("{chat_files}/own.py")["letters"]
for name in "ab":
    run = lever_grpo.fit({settings}, train_dataset=rows, reward_funcs=letters, output_dir=name)
    assert run.summary["status"] == "finished"
""")
    line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "script.py"]
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    finish(subprocess.Popen(line, cwd=tmp_path, **pipe))
    alone = Run(fit().folder).curve("grad_norm")
    for name in "ab":
        assert "strategy: ddp" in (tmp_path / name / "config.yaml").read_text()
        assert Run(tmp_path / name).curve("grad_norm") == pytest.approx(alone, rel=1e-3)


def test_the_manuals_example_runs(chat_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [code] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text())
    exec(code.replace('"grpo.max_steps=20"', f'"grpo.max_steps=2", "model.name={chat_model}"'), {})
    assert f"{tmp_path}/runs/first 0." in capsys.readouterr().out


@pytest.mark.parametrize("name", sorted({*rewards.__all__} - {"code_tests"}))
def test_a_built_in_reward_is_called_as_trl_calls_one(name):
    reward = pickle.loads(pickle.dumps(getattr(rewards, name)))
    right = "<think>a</think><answer>7</answer>" if re.match("menu|think|answer", name) else "7"
    texts = ("#### 7" if "math" in name else right, "no")
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    unused = {"prompts": ["a", "a"], "completion_ids": [[1], [2]], "trainer_state": None}
    assert reward(completions=completions, solution=["7", "7"], **unused) == [1, 0]
