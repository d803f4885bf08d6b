"""The doctor does no harm: it stops no sound run, and changes no result."""

import json

import pytest
import torch

from tests.support import planted, vision
from tests.support.commands import Run, command, finish, start
from tests.support.wandb_file import read_run

pytestmark = pytest.mark.slow

RECIPES = ["selector", "lever_plus", "custom", "bfloat16", "math", "fairness"]
RECIPES += ["video_qa", "selector_vqa"]
RECIPES += [pytest.param("negative_points", marks=pytest.mark.downloads)]  # the real SAM2


@pytest.fixture(scope="module")
def recipes(text_task, stored_task, chat_task, chat_model, smol_vlm, tmp_path_factory):
    """Overrides for a short, healthy run of each recipe.

    The online ones fill a small `doctor.window`, so that every check runs.
    """
    small = ["data.max_val=2", "data.max_test=2", "grpo.max_steps=2", "doctor.window=8"]
    small += ["grpo.prompts_per_step=4", "grpo.group_size=4"]
    # A tiny model can be taught a few rows, and is then as uncertain as a real one on many.
    taught = ["data.max_train=4", "lora.r=0", "sft.lr=0.01", "sft.prompts_per_step=2", *small]
    taught += ["checkpoint.metric=last", "grpo.lr=1e-5"]
    llm = [f"model.name={chat_model}", *taught]
    vlm = [f"model.name={smol_vlm}", "media.size=32"]
    clip = vision.save_clip(tmp_path_factory.mktemp("clip"))
    encoders = [f"selector.encoder={clip}", f"image_encoder.name={clip}", "selector.width=16"]
    return {
        "selector": [*text_task, "grpo.online_steps=3", "rce.epochs=1", "grpo.epochs=1"],
        "lever_plus": stored_task,
        "custom": [*chat_task, *small, "sft.max_steps=3"],
        "bfloat16": [*chat_task, *small, "model.dtype=bfloat16", "sampling.temperature=0.7"],
        "math": ["experiment=math", *llm, "sft.max_steps=20"],
        "fairness": ["experiment=fairness_hallucination", *llm, "sft.max_steps=30"],
        "video_qa": [
            *("experiment=video_qa", *vlm, *taught, "sft.max_steps=40", "sft.eval_every=99"),
            *("data.sample=short", "sampling.max_new_tokens=56"),  # a byte is a token here
        ],
        "negative_points": [
            *("experiment=negative_points", *vlm, *taught, "sft.max_steps=110"),
            *("sft.lr=5e-3", "sft.eval_every=999"),  # at a higher rate, the last loss is by chance
            *("segmenter.size=256", "segmenter.coordinates=pixels", "data.max_train=2"),
            *("sampling.temperature=0.5", "grpo.group_size=8", "doctor.window=4"),
        ],
        "selector_vqa": [
            *("experiment=selector_vqa", *vlm, *encoders, *small[:3]),
            *("data.max_train=12", "rce.epochs=1", "reward=hard_plus_gtprob_plus_rel"),
        ],
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", RECIPES)
def test_no_healthy_recipe_is_stopped(train, recipes, name, seed):
    run = train(*recipes[name], f"seed={seed}")
    assert (run.summary["status"], run.findings("stop")) == ("finished", {})
    assert any(run.curve("groups/live")) or all(run.curve("reward/correct"))


@pytest.mark.slow
def test_a_solved_task_is_no_fault_even_when_it_starts_solved(train, chat_task, tmp_path):
    rows = [
        {"prompt": text, "completion": "get", "answer": "get"}
        for text, _ in planted.labelled_rows()
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    easy = (
        *chat_task,
        f"data.train={tmp_path}/rows.json",
        "reward.functions=[exact_match]",
        "lora.r=0",
    )
    easy += (
        "sampling.temperature=0.2",
        "grpo.prompts_per_step=16",
        "grpo.max_steps=4",
        "grpo.lr=1e-4",
    )
    learned = train(*easy, "sft.max_steps=40")
    for run in (learned, train(*easy, f"init_from={learned.path}")):
        assert run.curve("groups/live") == [0] * 4
        assert run.findings() == {}


@pytest.mark.parametrize("name", ["selector", "custom"])
def test_the_weights_are_the_same_with_the_checks_on_and_off(train, recipes, name):
    torch.manual_seed(0)
    on, state = train(*recipes[name], "doctor.probe_every=2"), torch.get_rng_state()
    torch.manual_seed(0)
    settings = [setting for setting in recipes[name] if not setting.startswith("doctor.")]
    off = train(*settings, "doctor.enabled=false")
    assert on.last_weights().equal(off.last_weights())
    assert on.untimed_steps() == off.untimed_steps()
    assert state.equal(torch.get_rng_state())


def test_the_first_two_steps_show_the_tokens_around_the_boundary(train, chat_task, capsys):
    boundaries = train(*chat_task).summary["boundaries"]
    assert [line.partition(":")[0] for line in boundaries] == ["GRPO step 1", "GRPO step 2"]
    assert "t\\n', and the loss covers" in boundaries[0]
    assert boundaries[0] in capsys.readouterr().err


def test_the_command_estimates_a_run_and_trains_nothing(recipes, train, tmp_path, capsys):
    for name in ("selector", "custom"):
        command("doctor", *recipes[name], f"hydra.run.dir={tmp_path / name}")
        estimate = Run(tmp_path / name).summary["estimate"]
        assert {"collecting", "GRPO", "evaluating"} < set(estimate["seconds"])
        assert min(estimate["seconds"].values()) > 0
        assert 0.1 < estimate["gigabytes"]["memory"] < 50
        assert "The run should take about" in capsys.readouterr().err
        assert [file.name for file in (tmp_path / name).iterdir()] == ["summary.json"]
    run = train(*recipes["custom"], folder=tmp_path / "custom")
    before = run.files()
    command("doctor", f"resume={run.path}")
    assert run.files() == before


def test_the_command_goes_on_until_it_knows_that_the_groups_are_dead(
    chat_task, chat_files, tmp_path
):
    dead = (f"reward.functions=[{chat_files}/own.py:one]", "grpo.prompts_per_step=2")
    with pytest.raises(SystemExit) as stop:
        command("doctor", *chat_task, *dead, "grpo.max_steps=99", f"hydra.run.dir={tmp_path}")
    assert stop.value.code == 3
    assert "so does nonsense" in Run(tmp_path).findings("stop")["dead_groups"]


@pytest.mark.slow
def test_two_ranks_stop_together_and_wandb_gets_the_finding(tmp_path):
    stalled = (*planted.write_stalled_file(tmp_path, 1, 100), "reward=hard_only")
    ranks = ("trainer=ddp", "trainer.accelerator=cpu", f"hydra.run.dir={tmp_path}/run")
    output = finish(start("train", *stalled, *ranks), status=3)
    assert output.count("STOP dead_groups") == 1
    assert "Traceback" not in output
    summary = read_run(next(tmp_path.glob("run/wandb/offline-run-*/*.wandb")))["summary"]
    assert (summary["status"], summary["findings"]) == ("stopped", "dead_groups")
