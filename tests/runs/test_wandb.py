import json
import shutil
import time
from unittest import mock

import psutil
import pytest
import wandb

from lever_grpo.training.module import StageModule
from tests.support.commands import Run, command
from tests.support.wandb_file import read_run

pytestmark = pytest.mark.slow

PER_STEP = """
    reward/mean reward/terms/hard reward/terms/probability reward/unscored groups/live advantage/std
    advantage/max loss/policy kl beta entropy clipped grad_norm lr length/mean length/truncated
    time/step time/sample time/reward time/update
"""


def test_with_no_key_one_offline_run_holds_both_stages(train, text_task, capsys):
    settings = ("rce.epochs=1", "grpo.mode=online", "grpo.max_steps=2", "grpo.lr=0.01")
    run = train(*text_task, *settings, "logger.project=trial")
    [file] = run.path.glob("wandb/offline-run-*/*.wandb")
    assert f"wandb sync {file.parent}" in capsys.readouterr().err

    logged = read_run(file)
    assert (logged["project"], logged["config"]["grpo"]["lr"]) == ("trial", 0.01)
    assert "${" not in json.dumps(logged["config"])
    steps = [row for row in logged["history"] if "stage" in row]
    assert [(row["stage"], row["trainer/global_step"]) for row in steps] == [
        (row["stage"], row["step"]) for row in run.steps()
    ]
    for key in PER_STEP.split():
        assert steps[-1][key] == pytest.approx(run.steps()[-1][key])
    assert ("pretrain/loss" in steps[0], "loss" in steps[0]) == (True, False)
    validation = [row for row in logged["history"] if "val/weights_moved" in row][-1]
    assert validation["val/weights_moved"] > 0
    assert validation["val/outputs_changed"] > 0
    assert logged["summary"]["eval.grpo.accuracy"] == run.summary["eval"]["grpo"]["accuracy"]

    [table] = file.parent.glob("files/media/table/test/grpo/*.json")
    table = json.loads(table.read_text())
    assert {"input", "demonstrations", "output", "reward"} <= set(table["columns"])
    assert len(table["data"]) == 24

    command("train", f"resume={run.path}", "grpo.max_steps=3")
    assert [read_run(path)["id"] for path in run.path.glob("wandb/offline-*/*.wandb")] == [
        logged["id"]
    ] * 2


def test_each_job_of_a_multirun_has_its_own_run(stored_task, tmp_path):
    command(
        "train", "-m", *stored_task, "grpo.max_steps=1", "seed=3,4", f"hydra.sweep.dir={tmp_path}"
    )
    logged = [read_run(file) for file in sorted(tmp_path.glob("*/wandb/offline-*/*.wandb"))]
    assert [run["config"]["seed"] for run in logged] == [3, 4]
    assert logged[0]["id"] != logged[1]["id"]
    assert Run(tmp_path / "1").summary["status"] == "finished"


def test_logger_none_leaves_no_trace(finished):
    assert not (finished.path / "wandb").exists()


def test_a_run_outlives_wandbs_own_process(train, stored_task, monkeypatch, capsys):
    """SLURM's SIGTERM goes to every process of a job."""
    update = StageModule.optimize

    def update_after_ending_wandb(module, *arguments):
        if (module.stage, module.steps_done) == ("pretrain", 1):
            services = [
                child for child in psutil.Process().children() if child.name() == "wandb-core"
            ]
            for service in services:
                service.terminate()
            assert psutil.wait_procs(services, timeout=20)[0]
        return update(module, *arguments)

    monkeypatch.setattr(StageModule, "optimize", update_after_ending_wandb)
    assert train(*stored_task, "logger=wandb").summary["status"] == "finished"
    assert capsys.readouterr().err.count("W&B has failed") == 1
    monkeypatch.undo()
    after = train(*stored_task, "logger=wandb", "grpo.epochs=0")
    assert read_run(next(after.path.glob("wandb/*/*.wandb")))["summary"]["status"] == "finished"


def test_a_resumed_run_goes_on_in_the_same_wandb_run(train, stored_task):
    run = train(*stored_task, "logger=wandb", "rce.epochs=0", "grpo.max_steps=2")
    time.sleep(1)  # an offline run's folder is named by the second
    command("train", f"resume={run.path}", "grpo.max_steps=4")
    first, second = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    rows = [row for file in (first, second) for row in read_run(file)["history"]]
    assert first.name == second.name  # the run's id
    assert read_run(second)["resumes"]  # or syncing it would replace the first part
    assert [row["trainer/global_step"] for row in rows if "stage" in row] == [1, 2, 3, 4]


def test_the_users_own_run_stays_open_and_gets_nothing(train, stored_task, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "mine")
    with wandb.init(dir=tmp_path, mode="offline") as own:
        run = train(*stored_task, "logger=wandb", "grpo.epochs=0", f"logger.tags=[{'x' * 65}]")
        assert wandb.run is own
        own.log({"mine": 1})
    wandb.teardown()
    [row] = read_run(next(tmp_path.glob("wandb/offline-*/*.wandb")))["history"]
    assert row["mine"] == 1
    logged = read_run(next(run.path.glob("wandb/offline-*/*.wandb")))
    assert (logged["summary"]["status"], logged["tags"]) == ("finished", ["mine", "x" * 64])


def test_a_wandb_that_does_not_start_ends_no_training(train, stored_task, capsys):
    with mock.patch.object(wandb, "init", side_effect=wandb.errors.CommError("no route")):
        assert train(*stored_task, "logger=wandb").summary["status"] == "finished"
    assert "W&B has failed, and the run goes on" in capsys.readouterr().err


def test_steps_that_a_resume_repeats_are_not_sent_twice(train, stored_task):
    line = ("logger=wandb", "rce.epochs=0", "grpo.max_steps=3", "checkpoint.every_steps=1")
    run = train(*stored_task, *line)
    shutil.copy(run.path / "checkpoints" / "grpo-1.pt", run.path / "checkpoints" / "grpo.pt")
    time.sleep(1)
    command("train", f"resume={run.path}", "grpo.max_steps=4")
    rows = [row for x in run.path.glob("wandb/offline-*/*.wandb") for row in read_run(x)["history"]]
    assert sorted(row["trainer/global_step"] for row in rows if "stage" in row) == [1, 2, 3, 4]
