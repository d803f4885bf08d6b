"""Whole runs of episodes: learning, resuming, ranks, `fit`, `predict` and the doctor."""

import json
from dataclasses import replace
from statistics import fmean

import pytest
import torch

import lever_grpo
from lever_grpo.rendering.transcript import Transcript
from lever_grpo.rendering.turns import calling
from tests.support.commands import Run, command, read_lines, refusal
from tests.support.episodes import GAME, ROWS, Echo, add

pytestmark = pytest.mark.slow

COUNTED = "reward.functions=[tests.support.episodes:counted]"


@pytest.fixture(scope="module")
def game(chat_model):
    return (*GAME, f"model.name={chat_model}", "checkpoint.metric=last")


@pytest.fixture(scope="module")
def played(train, game):
    return train(*game, COUNTED, "grpo.max_steps=3", "eval.samples=2")


def test_it_learns_a_game_that_has_no_rows(train, game):
    run = train(*game, "grpo.max_steps=25", "kl=none", "lora.targets=all-linear")
    rewards = run.curve("reward/terms/environment")
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.3
    assert max(step["logprob_gap"] for step in run.steps()[:5]) < 1e-4
    assert run.summary["eval"]["grpo"]["episode/turns"] == 3


def test_episodes_are_in_the_log_the_predictions_and_the_report(played):
    [first, *_] = read_lines(played.path / "completions.jsonl")
    assert first["prompt"].startswith(" Round ")
    assert any("\n[user] You wrote " in sample["completion"] for sample in first["samples"])
    assert min(played.curve("episode/turns")) > 1
    report = (played.path / "report.html").read_text()
    assert "In an episode" in report
    assert "[user] You wrote " in report


def test_predict_plays_episodes(played, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    files = f"input={tmp_path}/rows.json", f"output={tmp_path}/out.jsonl"
    command("predict", f"run={played.path}", *files, "sampling.stop=[a,b,c,d,e,f,g,h,i,o,t,s,n,r]")
    line = max(read_lines(tmp_path / "out.jsonl"), key=lambda line: len(line["messages"]))
    assert " up. Round " in line["prompt"][0]["content"]
    assert [message["role"] for message in line["messages"][:3]] == [
        "assistant",
        "user",
        "assistant",
    ]
    assert line["completion"] == line["messages"][-1]["content"]


def test_a_resumed_run_ends_where_an_unbroken_one_does(train, game, played):
    part = train(*game, COUNTED, "grpo.max_steps=1", "eval.samples=2")
    command("train", f"resume={part.path}", "grpo.max_steps=3")
    assert part.last_weights().equal(played.last_weights())


def test_two_ranks_train_as_one_does(game, played, pair, tmp_path):
    settings = ("trainer=fsdp", "trainer.accelerator=cpu", "logger=none")
    line = (*game, COUNTED, "grpo.max_steps=3", *settings, f"hydra.run.dir={tmp_path}")
    status, output = pair.run("train", *line)
    assert status == 0, output
    assert Run(tmp_path).curve("reward/mean") == pytest.approx(played.curve("reward/mean"))
    torch.testing.assert_close(
        Run(tmp_path).last_weights(), played.last_weights(), atol=1e-3, rtol=0
    )


def test_fit_takes_named_environments_and_its_run_plays_with_them(game, tmp_path):
    class Short(Echo):
        def on_reply(self, messages):
            super().on_reply(messages)

    rows = [row | {"environment": "short" if row["answer"] % 2 else "long"} for row in ROWS]
    settings = [text for text in game if not text.startswith("environment.factory")]
    run = lever_grpo.fit(
        [*settings, "grpo.max_steps=2", "logger=none", "data.task_column=environment"],
        train_dataset=rows,
        environment_factory={"long": Echo, "short": Short},
        output_dir=tmp_path,
    )
    steps = Run(tmp_path).steps()
    assert {step["task/short/episode/turns"] for step in steps} == {1}
    assert max(step["task/long/episode/turns"] for step in steps) > 2
    assert len(run.load().sample(rows[:2], n=2)[1]) == 2
    with pytest.raises(lever_grpo.UserError, match="not one of: long, short"):
        run.load().generate(["Which one?"])
    assert "from lever_grpo.fit" in refusal("evaluate", f"run={tmp_path}")


def varied(completions):
    return [float(i % 2) for i in range(len(completions))]


def fit_tools(model, folder, tools, *overrides, rows=ROWS):
    sizes = ["grpo.max_steps=3", "grpo.group_size=2", "doctor.window=12", "logger=none"]
    line = [f"model.name={model}", *sizes, *overrides]
    lever_grpo.fit(line, train_dataset=rows, reward_funcs=varied, tools=tools, output_dir=folder)
    return Run(folder)


def test_sft_teaches_a_call_and_the_doctor_names_a_tool_that_always_fails(qwen, tmp_path):
    def ping() -> str:
        """Ask the server."""
        raise ConnectionError("it is down")

    shown = [calling("ping", {}), {"role": "tool", "content": "{'error': 'it is down'}"}]
    rows = [row | {"completion": [*shown, {"role": "assistant", "content": "no"}]} for row in ROWS]
    sft = ("sft.max_steps=60", "sft.lr=0.02", "lora.r=0", "sft.prompts_per_step=2")
    sampling = ("sampling.max_new_tokens=128", "sampling.temperature=0.3", "grpo.lr=1e-6")
    run = fit_tools(
        qwen, tmp_path, [ping], *sft, *sampling, "chat.template=chatml_tools", rows=rows
    )
    assert "raised ConnectionError(it is down)" in run.findings()["tool_failures"]
    assert "unparsed_calls" not in run.findings()
    assert run.summary["eval"]["pretrain"]["episode/failed_calls"] == 1


def test_the_doctor_names_tools_that_are_ignored_and_calls_that_never_parse(chat_model, tmp_path):
    findings = fit_tools(chat_model, tmp_path, [add], "sampling.max_new_tokens=8").findings()
    assert "does not mention add" in findings["tools_ignored"]
    assert "No tool call was found" in findings["unparsed_calls"]


def test_the_doctor_stops_a_run_with_an_observation_in_its_loss(game, monkeypatch, capsys):
    rollout = Transcript.rollout
    monkeypatch.setattr(Transcript, "rollout", lambda *x: replace(rollout(*x), loss_mask=()))
    with pytest.raises(SystemExit) as stop:
        command("doctor", *game, "logger=none")
    assert stop.value.code == 3
    assert "observation_in_loss" in "".join(capsys.readouterr())
