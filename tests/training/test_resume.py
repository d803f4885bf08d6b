import itertools
import shutil
import signal
from datetime import date

import pytest
import torch
import yaml

import lever_grpo
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.runs import folder
from lever_grpo.training.module import StageModule
from tests.support import models
from tests.support.commands import Run, command, refusal

pytestmark = pytest.mark.slow

BASE = ("rce.epochs=2", "rce.lr=1e-3", "grpo.lr=3e-3", "grpo.eval_every=2")


def assert_same(resumed, whole):
    assert resumed.untimed_steps() == whole.untimed_steps()
    assert resumed.last_weights().equal(whole.last_weights())
    assert resumed.summary == whole.summary
    model = "export/model.safetensors"
    assert (resumed.path / model).read_bytes() == (whole.path / model).read_bytes()


@pytest.mark.parametrize(
    "settings",
    [
        "grpo.mode=offline kl=adaptive",
        "grpo.mode=online curriculum=easy_to_hard grpo.resample_rounds=1 data.max_train=32",
        "grpo.epochs=1 grpo.prompts_per_step=40 grpo.online_steps=4",
    ],
)
def test_three_steps_a_resume_and_three_more_equal_six(train, text_task, settings):
    line = (*text_task, *BASE, *settings.split(), "grpo.eval_every=3")
    whole, half = (train(*line, f"grpo.max_steps={steps}") for steps in (6, 3))
    assert len(half.steps("grpo")) == 3
    command("train", f"resume={half.path}", "grpo.max_steps=6")
    assert len(half.steps("grpo")) == 6
    assert_same(half, whole)


@pytest.mark.parametrize(  # RCE has 10 steps, and an epoch 5
    ("steps", "every_seconds"), [(0, 0), (3, 0), (10, 0), (15, 0), (17, 0), (17, 999)]
)
def test_a_run_that_crashed_resumes_exactly(train, stored_task, tmp_path, steps, every_seconds):
    settings = (*stored_task, *BASE, "grpo.epochs=2", "lr=cosine")
    whole, update, calls = train(*settings), StageModule.optimize, itertools.count()

    def crash(*arguments):
        if next(calls) == steps:
            raise MemoryError("planted")
        return update(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StageModule, "optimize", crash)
        with pytest.raises(MemoryError):
            train(*settings, f"checkpoint.every_seconds={every_seconds}", folder=tmp_path)
    assert Run(tmp_path).summary["status"] == "failed"
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "gr')
    command("train", f"resume={tmp_path}")
    assert_same(Run(tmp_path), whole)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, "143"), (signal.SIGINT, "130")])
def test_a_signal_saves_first_and_is_no_success(
    train, stored_task, tmp_path, monkeypatch, sent, status
):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    update = StageModule.optimize

    def terminate(module, *arguments):
        if module.steps_done == 2:
            signal.raise_signal(sent)
        return update(module, *arguments)

    monkeypatch.setattr(StageModule, "optimize", terminate)
    with pytest.raises(SystemExit, match=status):
        train(*stored_task, folder=tmp_path)
    assert torch.load(tmp_path / "checkpoints" / "pretrain.pt")["steps_done"] == 3
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_a_resume_keeps_its_groups_though_the_reader_has_recovered(train, planted_data, server):
    settings = (*planted_data, *server.overrides, "model.retries=0", "data.max_train=20")
    settings += ("reward=hard_only", "rce.epochs=0", "grpo.prompts_per_step=5")
    server.interfere = lambda request: (500, "{}") if request["prompt"].startswith("ship") else None
    whole, half = (train(*settings, f"grpo.max_steps={steps}") for steps in (4, 2))
    server.interfere = lambda request: None
    command("train", f"resume={half.path}", "grpo.max_steps=4")
    assert half.untimed_steps() == whole.untimed_steps()


def test_resuming_into_another_folder_leaves_the_first_alone(train, stored_task):
    whole = train(*stored_task, *BASE, "grpo.max_steps=4")
    rce_only = train(*stored_task, *BASE, "grpo.max_steps=0")
    before = rce_only.files()
    assert_same(train(*stored_task, *BASE, f"resume={rce_only.path}", "grpo.max_steps=4"), whole)
    assert rce_only.files() == before


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("grpo.lr=0.5", "with grpo.lr=0.5: it ran with 0.003"),
        ("advantage=rank", "with advantage.name=rank"),
        ("experiment=selector_online", "it ran experiment=selector"),
        ("grpo.max_steps=0", "with grpo.max_steps=0"),
        ("grpo.max_steps=2", "with grpo.max_steps=2"),
        ("grpo.epochs=3", "with grpo.epochs=3"),
    ],
)
def test_a_change_that_would_make_it_wrong_is_refused_by_name(finished, tmp_path, change, expected):
    copy = Run(shutil.copytree(finished.path, tmp_path / "run"))
    before = copy.files()
    assert expected in refusal("train", f"resume={copy.path}", change)
    assert copy.files() == before


def test_changed_data_is_refused(finished, tmp_path):
    (tmp_path / "other.csv").write_text("text,label\n" + "".join(f"{i},x\n" for i in range(20)))
    before = finished.files()
    message = refusal("train", f"resume={finished.path}", f"data.train={tmp_path}/other.csv")
    assert "its data has changed" in message
    assert finished.files() == before


def test_init_from_starts_where_a_run_ended(train, text_task, finished):
    run = train(*text_task, f"init_from={finished.path}", "rce.epochs=0", "grpo.max_steps=1")
    assert run.summary["eval"]["start"] == finished.summary["eval"]["grpo"]
    assert run.curve("kl") == [0]
    assert "don't fit" in refusal(
        "train", *text_task, f"init_from={finished.path}", "selector.width=8"
    )


def test_a_later_end_that_cannot_come_is_explained(train, stored_task, capsys):
    settings = (*stored_task, "rce.epochs=0", "grpo.max_steps=2")
    command("train", f"resume={train(*settings).path}", "grpo.epochs=9")
    assert "has reached grpo.max_steps=2" in capsys.readouterr().err


def test_a_base_model_is_known_by_its_weights(train, chat_task, chat_model, tmp_path, capsys):
    base = shutil.copytree(chat_model, tmp_path / "base")
    run = train(*chat_task, f"model.name={base}", "grpo.max_steps=1")
    moved = shutil.copytree(base, tmp_path / "moved")
    models.save_chat(base, initializer_range=0.1)
    before = run.files()
    assert f"{base} does not hold what model.name held" in refusal("train", f"resume={run.path}")
    assert run.files() == before
    assert "trained on other weights" not in capsys.readouterr().err
    lever_grpo.load(run.path)
    assert f"trained on other weights than {base} holds" in capsys.readouterr().err
    (moved / "chat_template.jinja").write_text(f"{models.CHAT_TEMPLATE} ")
    command("train", f"resume={run.path}", f"model.name={moved}", "grpo.max_steps=2")
    assert len(run.steps()) == 2
    assert "chat_template.jinja of" in capsys.readouterr().err
    lever_grpo.load(run.path)
    assert "trained on other weights" not in capsys.readouterr().err


def test_init_from_and_its_base_may_move_but_not_change(train, chat_task, chat_model, tmp_path):
    base = shutil.copytree(chat_model, tmp_path / "base")
    settings = (*chat_task, f"model.name={base}", "grpo.max_steps=1")
    first = train(*settings)
    second = train(*settings, f"init_from={first.path}")
    export = shutil.move(first.path / "export", tmp_path / "export")
    resume = (f"resume={second.path}", f"init_from={export}", "grpo.max_steps=2")
    models.save_chat(base, initializer_range=0.1)
    assert "what model.name held" in refusal("train", *resume)
    shutil.rmtree(base)
    command("train", *resume, f"model.name={chat_model}")
    assert len(second.steps()) == 2
    other = train(*chat_task, "grpo.max_steps=1", "seed=1")
    assert "what init_from held" in refusal("train", resume[0], f"init_from={other.path}")


def test_a_run_with_no_fingerprints_knows_its_model_by_name(train, chat_task, chat_model, tmp_path):
    run = train(*chat_task, "grpo.max_steps=1")
    record = yaml.safe_load((run.path / "config.yaml").read_text())
    del record["models"], record["date"]
    (run.path / "config.yaml").write_text(yaml.safe_dump(record, sort_keys=False))
    copy = shutil.copytree(chat_model, tmp_path / "copy")
    assert "with model.name=" in refusal("train", f"resume={run.path}", f"model.name={copy}")
    command("train", f"resume={run.path}", "grpo.max_steps=2")
    assert len(run.steps()) == 2


def test_a_selector_knows_its_reader_and_encoder_too(train, planted_data, llama, encoder, tmp_path):
    small = ("data.max_train=12", "data.max_val=4", "data.max_test=4", "rce.epochs=1")
    run = train(
        *planted_data, f"model.name={llama}", *small, "grpo.max_steps=0", "doctor.on_fault=warn"
    )
    other = models.save_causal(tmp_path / "other", initializer_range=0.1)
    assert "what model.name held" in refusal("train", f"resume={run.path}", f"model.name={other}")
    reader, moved = (shutil.copytree(path, tmp_path / path.name) for path in (llama, encoder))
    command("train", f"resume={run.path}", f"model.name={reader}", f"selector.encoder={moved}")
    assert run.summary["status"] == "finished"


def test_a_template_keeps_its_text_and_the_date_of_the_start(
    train, chat_task, tmp_path, monkeypatch
):
    file = tmp_path / "dated.jinja"
    file.write_text("{{ strftime_now('%Y-%m-%d') }}" + models.CHAT_TEMPLATE)
    monkeypatch.setattr(folder, "_today", lambda: date(2001, 2, 3))
    run = train(*chat_task, f"chat.template={file}", "grpo.max_steps=1")
    monkeypatch.setattr(folder, "_today", lambda: date(2001, 2, 4))
    days, encode = set(), Renderer.encode_prompt

    def note_day(renderer, *arguments):
        days.add(renderer.decode(tokens := encode(renderer, *arguments))[:10])
        return tokens

    monkeypatch.setattr(Renderer, "encode_prompt", note_day)
    moved = file.rename(tmp_path / "moved.jinja")
    copy = train(*chat_task, f"resume={run.path}", f"chat.template={moved}", "grpo.max_steps=2")
    command("train", f"resume={copy.path}", "grpo.max_steps=3")
    lever_grpo.load(copy.path).generate([[{"role": "user", "content": "a"}]])
    assert days == {"2001-02-03"}
    moved.write_text(models.CHAT_TEMPLATE)
    assert "what chat.template held" in refusal("train", f"resume={copy.path}")
