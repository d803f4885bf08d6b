"""Kept steps, and what can be made of one: an export, a start and a branch."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lever_grpo
from tests.support.commands import Run, command, refusal

pytestmark = pytest.mark.slow

KEEPING = ("grpo.max_steps=8", "checkpoint.every_steps=2", "checkpoint.keep=3")


@pytest.fixture(scope="module")
def settings(chat_task):
    return [*chat_task, "sft.max_steps=2", "checkpoint.metric=last", "kl=adaptive"]


@pytest.fixture(scope="module")
def parent(train, settings):
    return train(*settings, *KEEPING)


@pytest.fixture(scope="module")
def short(train, settings):
    """A run that ends at the parent's step 4."""
    return train(*settings, "grpo.max_steps=4")


def adapter(export):
    return (export / "adapter_model.safetensors").read_bytes()


def branch(parent, folder, *overrides):
    command("train", f"branch_from={parent.path}", "step=4", *overrides, f"hydra.run.dir={folder}")
    return Run(folder)


def test_the_latest_steps_are_kept_and_the_last_is_exported(parent, tmp_path):
    kept = sorted(path.name for path in parent.path.glob("checkpoints/grpo-*.pt"))
    assert kept == ["grpo-4.pt", "grpo-6.pt", "grpo-8.pt"]
    assert parent.summary["stages"]["grpo"]["kept_step"] == 8
    command("export", f"run={parent.path}", "step=last", f"output={tmp_path}")
    assert adapter(tmp_path) == adapter(parent.path / "export")


def test_a_step_is_the_run_that_ended_there(parent, short, train, settings, tmp_path):
    step, before = (f"run={parent.path}", "step=4"), parent.files()
    command("export", *step, f"output={tmp_path}/out")
    assert (
        adapter(tmp_path / "out")
        == adapter(short.path / "export")
        != adapter(parent.path / "export")
    )
    command("evaluate", *step, f"hydra.run.dir={tmp_path}/scores")
    assert Run(tmp_path / "scores").summary["eval"]["grpo"] == short.summary["eval"]["grpo"]
    assert parent.files() == before
    starts = ((f"init_from={parent.path}", "step=4"), (f"init_from={short.path}",))
    first, second = (train(*settings, *start) for start in starts)
    assert torch.equal(first.last_weights(), second.last_weights())


def test_a_merged_export_is_a_plain_model_with_the_same_logits(parent, tmp_path):
    command("export", f"run={parent.path}", "step=6", "merge=true", f"output={tmp_path}")
    assert not (tmp_path / "adapter_config.json").exists()
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    adapted, ids = lever_grpo.load(parent.path, step=6), torch.arange(10, 30)[None]
    torch.testing.assert_close(merged(ids).logits, adapted.model(ids).logits, atol=1e-4, rtol=0)
    rank = adapted.model.peft_config["default"].r
    assert f"LoRA adapter of rank {rank}, which is merged" in (tmp_path / "README.md").read_text()
    assert lever_grpo.load(tmp_path).generate(["hello"]) == adapted.generate(["hello"])


def test_a_full_model_and_a_selector_export_their_steps(train, settings, stored_task, tmp_path):
    for name, task in {"full": (*settings, "lora.r=0"), "selector": stored_task}.items():
        run = train(*task, *KEEPING, "checkpoint.metric=last")
        command("export", f"run={run.path}", "step=8", f"output={tmp_path / name}")
        torch.testing.assert_close(
            load_file(tmp_path / name / "model.safetensors"), run.exported, atol=0, rtol=0
        )


def test_export_replaces_only_another_export_and_only_if_asked(parent, tmp_path):
    run = f"run={parent.path}"
    assert "It has: 4, 6, 8" in refusal("export", run, "step=2", f"output={tmp_path}/a")
    command("export", run, f"output={tmp_path}/a")
    assert "overwrite=true" in refusal("export", run, f"output={tmp_path}/a")
    command("export", run, "step=4", f"output={tmp_path}/a", "overwrite=true")
    for other in (tmp_path, parent.path / "export"):
        assert "not this command's" in refusal("export", run, f"output={other}", "overwrite=true")


def test_an_unchanged_branch_repeats_its_parent_and_outlives_it(parent, short, tmp_path):
    shutil.copytree(parent.path, tmp_path / "parent")
    run = branch(Run(tmp_path / "parent"), tmp_path / "branch", "grpo.max_steps=6")
    assert run.summary["eval"]["start"] == short.summary["eval"]["grpo"]
    shutil.rmtree(tmp_path / "parent")
    command("train", f"resume={run.path}", "grpo.max_steps=8")
    assert torch.equal(run.last_weights(), parent.last_weights())
    for metric in ("kl", "beta", "stage_step"):
        assert run.curve(metric) == parent.curve(metric)[4:]
    assert (run.summary["parent"]["path"], run.summary["parent"]["step"]) == (
        str(tmp_path / "parent"),
        4,
    )


def test_a_branch_takes_other_settings_and_keeps_the_reference(parent, chat_files, tmp_path):
    other = ("method=grpo", "grpo.lr=1e-3", f"reward.functions=[{chat_files}/own.py:even]")
    run = branch(parent, tmp_path, *other)
    assert (run.curve("lr"), run.curve("beta")) == ([1e-3] * 4, [0.04] * 4)
    assert run.curve("kl")[0] == pytest.approx(parent.curve("kl")[4])
    assert "terms/even" in run.summary["eval"]["start"]
    assert "branched from step 4" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("lora.r=4", "init_from"),
        ("data.max_val=4", "init_from"),
        ("grpo.max_steps=4", "above that"),
    ],
)
def test_a_branch_that_can_not_go_on_is_refused(parent, tmp_path, override, cause):
    line = (f"branch_from={parent.path}", "step=4", override, f"hydra.run.dir={tmp_path}")
    assert cause in refusal("train", *line)


def test_a_decayed_run_is_extended_and_says_what_the_rate_does(train, chat_task, capsys):
    run = train(*chat_task, "lr=linear", "grpo.max_steps=4")
    command("train", f"resume={run.path}", "grpo.max_steps=8")
    assert run.curve("lr") == pytest.approx([x / 2000 for x in (20, 15, 10, 5, 4, 3, 2, 1)])
    said = "was 0.0025 at step 4. It is 0.002 at step 5, and under lr=linear is 0.0005 at step 8"
    assert said in capsys.readouterr().err
