"""What a user of Hydra expects: own config folders, nested targets, and `chdir`."""

import re
import shutil
import subprocess
import sys

import pytest
import yaml

from lever_grpo.config.files import CONF
from lever_grpo.config.targets import build_target
from tests.support.commands import Run, command, refusal

GROUPS = sorted({x.name for x in CONF.iterdir() if x.is_dir()} - {"folders", "hydra", "task"})


def test_a_target_may_hold_others_from_a_file_or_a_package(tmp_path):
    (tmp_path / "own.py").write_text("def pair(left, right): return left, right\n")
    own = f"{tmp_path}/own.py:pair"
    fraction = {"_target_": "fractions.Fraction", "_args_": [1, 2]}
    inner = {"_target_": own, "_partial_": True, "left": "${text}"}
    left, right = build_target("callbacks.a", {"_target_": own, "left": [fraction], "right": inner})
    assert (left, right(right=2)) == ([0.5], ("${text}", 2))


@pytest.mark.parametrize("group", GROUPS)
def test_an_own_folder_adds_an_option_to_any_group(group, tmp_path, capsys):
    built_in = sorted((CONF / group).glob("*.yaml"))[-1]
    (tmp_path / group).mkdir()
    shutil.copy(built_in, tmp_path / group / "mine.yaml")
    configs = []
    for option in (built_in.stem, "mine"):
        command("train", "--config-dir", tmp_path, "--cfg", "job", f"{group}={option}")
        configs.append(yaml.safe_load(capsys.readouterr().out))
    assert configs[0] == configs[1]


@pytest.mark.parametrize("text", ["name: strong\nbeta: 0.5", "beta: 0.5"])
def test_an_option_without_a_built_in_kind_is_told_so(text, tmp_path):
    (tmp_path / "kl").mkdir()
    (tmp_path / "kl" / "strong.yaml").write_text(text)
    message = refusal("train", "kl=strong", "--config-dir", tmp_path)
    assert "kl.name has to name the built-in kind" in message


@pytest.mark.slow
def test_relative_paths_hold_when_hydra_changes_the_folder(
    chat_task, chat_files, chat_model, tmp_path, monkeypatch
):
    shutil.copytree(chat_files, tmp_path / "files")
    shutil.copytree(chat_model, tmp_path / "model")
    (tmp_path / "conf" / "kl").mkdir(parents=True)
    (tmp_path / "conf" / "kl" / "strong.yaml").write_text("name: fixed\nbeta: 0.5\n")
    (tmp_path / "watch.py").write_text("from pytorch_lightning import Callback\n")
    monkeypatch.chdir(tmp_path)
    paths = ("model.name=model", "data.train=files/rows.jsonl", "hydra.run.dir=run")
    paths += ("reward.functions=[files/own.py:letters]", "+callbacks.a._target_=watch.py:Callback")
    line = (*chat_task, *paths, "kl=strong", "logger=none", "hydra.job.chdir=true")
    command("train", "--config-dir", "conf", *line)
    command("train", "resume=run", "grpo.max_steps=4", "hydra.job.chdir=true")
    assert Run(tmp_path / "run").curve("beta") == [0.5] * 4


def test_help_lists_the_groups_and_their_options(capsys):
    command("train", "--help")
    assert re.search(
        r"^Usage: lever-grpo train (.|\n)*\n  kl: adaptive, fixed, none\n", capsys.readouterr().out
    )


@pytest.mark.parametrize("module", ["train", "evaluate", "predict", "commands.comparing"])
def test_help_a_mistake_and_a_comparison_load_no_model_library(module):
    heavy = {"torch", "transformers", "pytorch_lightning"}
    check = f"import sys, lever_grpo.{module}; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
