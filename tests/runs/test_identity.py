"""Scores, caches and sweeps go by the content of graders and rows, and never by a name."""

import json
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from lever_grpo.config.objects import providing
from lever_grpo.config.source_code import code_hash
from lever_grpo.episodes.rewards.batch import RewardBatch
from lever_grpo.episodes.rewards.functions import RewardFunction
from lever_grpo.models import pretrained
from lever_grpo.runs.folder import RunFolder
from lever_grpo.workers.calls import Code
from tests.support.commands import command, composed, finish, refusal, start
from tests.support.planted_runs import write_arm
from tests.support.sweeps import sweep, table

REWARD = """
from identity_scale import SCALE

def even(completion_ids):
    return [SCALE * sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
"""


def write_reward(folder, scale):
    """Write a reward that imports its scale, and return its override."""
    folder.mkdir(exist_ok=True)
    (folder / "identity_scale.py").write_text(f"SCALE = {scale}\n")
    (folder / "own.py").write_text(REWARD)
    return f"reward.functions=[{folder}/own.py:even]"


def constant(folder, value):
    """Write a reward of the same name as others, and return its override."""
    folder.mkdir()
    code = f"def pay(completion_ids):\n    return [{value} + x[0] % 2 for x in completion_ids]\n"
    (folder / "own.py").write_text(code)
    return f"reward.functions=[{folder}/own.py:pay]"


def test_code_counts_with_its_imports_but_without_its_place_or_comments(tmp_path):
    for name, scale in {"first": "1", "moved": "1  # as ever", "changed": "2"}.items():
        write_reward(tmp_path / name, scale)
    first, moved, changed = (
        code_hash(f"{tmp_path / name}/own.py:even") for name in ("first", "moved", "changed")
    )
    assert first == moved != changed


def test_a_python_object_counts_with_the_values_that_it_closes_over():
    def scaled(scale):
        return lambda completions: [scale * len(text) for text in completions]

    with providing({"a": scaled(1), "b": scaled(1), "c": scaled(2)}):
        assert code_hash("fit:a") == code_hash("fit:b") != code_hash("fit:c")


def test_a_local_model_is_known_by_every_one_of_its_weights(chat_model, tmp_path):
    copy = shutil.copytree(chat_model, tmp_path / "copy", copy_function=shutil.copy)
    assert pretrained.identity(str(copy)) == pretrained.identity(str(chat_model))
    weights = {name: x.clone() for name, x in load_file(copy / "model.safetensors").items()}
    weights["lm_head.weight"][40, 3] += 1
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    assert pretrained.identity(str(copy)) != pretrained.identity(str(chat_model))


def test_a_random_reward_is_the_same_however_its_groups_are_dealt_to_ranks():
    def noisy(completions):
        return [random.random() for _ in completions]

    batch = RewardBatch({"completions": [*"abcd"]}, {}, [slice(0, 2), slice(2, 4)], "12", [7, 8])
    settings = composed("experiment=custom").reward
    function = RewardFunction("noisy", Code("noisy", noisy), False, settings, None)
    apart = [function(batch.for_group(i)).rewards for i in (0, 1)]
    assert function(batch).rewards == [*apart[0], *apart[1]]
    assert apart[0] != apart[1]


@pytest.mark.slow
def test_scores_of_other_graders_are_neither_pooled_nor_subtracted(train, chat_task, tmp_path):
    line = (*chat_task, "grpo.max_steps=1")
    graders = [constant(tmp_path / name, value) for name, value in {"a": 0, "b": 0, "c": 5}.items()]
    base = train(*line, graders[0], "seed=0")
    copied = train(*line, graders[1], "seed=1")
    faster = train(*line, graders[0], "seed=0", "grpo.lr=0.1")
    other = train(*line, graders[2], "seed=2")
    assert base.summary["identity"] == faster.summary["identity"]
    command("compare", *(run.path for run in (base, copied, faster, other)), "--out", tmp_path)
    rows = [(x["seeds"], x["reading"], bool(x["difference"])) for x in table(tmp_path).values()]
    assert rows == [
        ("2", "baseline", False),
        ("1", "unresolved", True),
        ("1", "not comparable", False),
    ]


@pytest.mark.slow
def test_a_sweep_goes_on_with_copied_files_and_not_with_a_changed_import(
    chat_task, chat_files, tmp_path
):
    def line(name, scale):
        reward = write_reward(tmp_path / name, scale)
        rows = shutil.copy(chat_files / "rows.jsonl", tmp_path / name)
        return *chat_task, "grpo.max_steps=1", reward, f"data.train={rows}", "seed=0,1"

    sweep(tmp_path / "sweep", *line("first", 1))
    metrics = RunFolder(tmp_path / "sweep" / "0").metrics.read_text()
    sweep(tmp_path / "sweep", *line("copy", 1))
    assert RunFolder(tmp_path / "sweep" / "0").metrics.read_text() == metrics
    again = ("--multirun", "logger=none", f"hydra.sweep.dir={tmp_path}/sweep")
    assert "the content of reward.functions" in refusal("train", *again, *line("first", 2))


@pytest.mark.slow
def test_a_crash_never_flatters_its_arm_and_missing_jobs_are_named(tmp_path):
    write_arm(tmp_path, "base", [60, 60, 60])
    write_arm(tmp_path, "bold", [80, 80, 80, 80])
    RunFolder(tmp_path / "bold,seed=3").write_summary({"status": "failed", "error": "no memory"})
    record = {"settings": {}, "identical_arms": [], "jobs": {"late,seed=0": ["late", 0]}}
    (tmp_path / "sweep.json").write_text(json.dumps({"format_version": 1, **record}))
    (tmp_path / "multirun.yaml").touch()
    command("compare", tmp_path)
    assert table(tmp_path)["bold"]["reading"] == "unresolved"
    page = (tmp_path / "comparison.html").read_text()
    assert "seed 3 crashed" in page
    assert "late has not run on seed 0" in page


@pytest.mark.slow
def test_a_resume_with_a_mended_reward_scores_its_start_again(train, chat_task, tmp_path):
    run = train(*chat_task, constant(tmp_path / "a", 100))
    constant(tmp_path / "b", 0)
    shutil.copy(tmp_path / "b" / "own.py", tmp_path / "a")
    finish(start("train", f"resume={run.path}", "grpo.max_steps=4"))
    assert all(scores["reward"] <= 1 for scores in run.summary["eval"].values())
    assert all(x["reward"] <= 1 for x in run.summary["stages"]["grpo"]["validations"])
