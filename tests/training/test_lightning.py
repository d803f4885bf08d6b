"""Lightning's own callbacks and Trainer arguments work in each stage, and across a resume."""

import inspect

import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer
from safetensors.torch import load_file

from lever_grpo import UserError
from lever_grpo.config.devices import Devices
from tests.support.commands import Run, command, composed

OWN = """
import torch
from pytorch_lightning import Callback

class Record(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, module, *_):
        seen = {
            "weights": module.state_dict(),
            "reference": module.reference and module.reference.state_dict(),
            "metrics": dict(trainer.callback_metrics),
        }
        torch.save(seen, f"{self.folder}/{trainer.global_step}.pt")

class Habits(Callback):
    def on_train_start(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.003

    def on_train_batch_end(self, trainer, module, outputs, *_):
        module.log("mean_loss", outputs["loss"], on_epoch=True)

    def on_validation_batch_end(self, trainer, module, *_):
        module.log("seen", 1.0)
"""
ONE_STEP = "+trainer.max_time={seconds:1e-3}"


def callback(name, **arguments):
    """Return the overrides that add one of Lightning's callbacks."""
    arguments = {"_target_": f"pytorch_lightning.callbacks.{name}", **arguments}
    return [f"+callbacks.{name}.{key}={value}" for key, value in arguments.items()]


AVERAGING = callback("EMAWeightAveraging", decay=0.5)


@pytest.fixture
def recording(tmp_path):
    """The overrides of a callback that saves what it sees after each step, as STEP.pt."""
    (tmp_path / "own.py").write_text(OWN)
    return f"+callbacks.r._target_={tmp_path}/own.py:Record", f"+callbacks.r.folder={tmp_path}"


def in_pieces(train, *settings):
    """Make a run under a time limit that is over after every step, and count its commands."""
    run, commands = train(*settings, ONE_STEP), 1
    while run.summary["status"] == "paused":
        command("train", f"resume={run.path}", ONE_STEP)
        commands += 1
    return run, commands


def exported(run):
    return load_file(run.path / "export" / "adapter_model.safetensors")


def test_a_callback_sees_every_metric_and_a_reference_that_stays(
    train, chat_task, recording, tmp_path
):
    run = train(*chat_task, *recording, "sft.max_steps=1", "grpo.eval_every=1")
    seen = {step: torch.load(tmp_path / f"{step}.pt") for step in (1, 2, 3, 4)}
    for step in run.steps():
        numbers = {k: x for k, x in step.items() if isinstance(x, float) and k != "epoch"}
        metrics = seen[step["step"]]["metrics"]
        assert {name: metrics[name].item() for name in numbers} == pytest.approx(numbers, rel=1e-5)
    assert "val/reward" in seen[3]["metrics"]
    assert seen[1]["reference"] is None
    torch.testing.assert_close(seen[4]["reference"], seen[2]["reference"], atol=0, rtol=0)
    assert any(not x.equal(seen[4]["weights"][k]) for k, x in seen[4]["reference"].items())


def test_a_callback_may_set_the_rate_and_log_means(train, chat_task, recording, tmp_path):
    habits = f"+callbacks.h._target_={tmp_path}/own.py:Habits"
    run = train(*chat_task, habits, *recording, "grpo.eval_every=1", "lr=constant")
    assert run.curve("lr") == [0.003] * 3
    metrics = torch.load(tmp_path / "3.pt")["metrics"]
    assert metrics["seen"] == 1
    assert metrics["mean_loss"].item() == pytest.approx(run.curve("loss")[-1])


def test_the_averaged_weights_are_exported_and_training_goes_on_from_its_own(
    train, chat_task, recording, tmp_path
):
    settings = (*chat_task, "checkpoint.metric=last", "grpo.eval_every=1")
    plain, averaged = train(*settings), train(*settings, *recording, *AVERAGING)
    assert averaged.curve("grad_norm") == plain.curve("grad_norm")
    first, second, third = (torch.load(tmp_path / f"{i}.pt")["weights"] for i in (1, 2, 3))
    expected = sum((first[k] / 4 + second[k] / 4 + third[k] / 2).square().sum() for k in first)
    found, last = (sum(x.square().sum() for x in exported(y).values()) for y in (averaged, plain))
    assert found.isclose(expected, rtol=1e-5)
    assert not found.isclose(last, rtol=1e-3)


@pytest.mark.slow
def test_a_run_that_its_time_limit_ends_resumes_exactly(train, chat_task):
    settings = (*chat_task, *AVERAGING, "checkpoint.metric=last", "sft.max_steps=2")
    settings += ("grpo.max_steps=4", "grpo.updates_per_rollout=2")
    whole, (pieces, commands) = train(*settings), in_pieces(train, *settings)
    assert commands == 3  # neither a batch nor a stage's last step is cut off
    assert pieces.untimed_steps() == whole.untimed_steps()
    assert pieces.summary["stages"] == whole.summary["stages"]
    torch.testing.assert_close(exported(pieces), exported(whole), atol=0, rtol=0)


@pytest.mark.slow
def test_early_stopping_has_its_patience_in_each_stage_and_across_resumes(train, chat_task):
    never_better = callback("EarlyStopping", monitor="val/reward", min_delta=9, patience=2)
    lengths = ("sft.max_steps=9", "sft.eval_every=1", "grpo.max_steps=9", "grpo.eval_every=1")
    run, _ = in_pieces(train, *chat_task, *never_better, *lengths)
    steps = run.steps()
    assert [step["stage"] for step in steps] == ["pretrain"] * 3 + ["grpo"] * 3
    command("train", f"resume={run.path}")
    assert run.steps() == steps


@pytest.mark.slow
def test_model_checkpoint_keeps_each_stages_best_and_it_can_be_exported(train, chat_task, tmp_path):
    lowest = callback("ModelCheckpoint", monitor="grad_norm", every_n_train_steps=1)
    run, _ = in_pieces(train, *chat_task, *lowest, "sft.max_steps=2")
    for stage in ("pretrain", "grpo"):
        [kept] = (run.path / "checkpoints" / stage).iterdir()
        best = min(run.steps(stage), key=lambda step: step["grad_norm"])["step"]
        assert kept.name == f"epoch=0-step={best}.ckpt"
    command("export", f"run={run.path}", f"step={best - 2}", f"output={tmp_path}/out")
    [file] = (tmp_path / "out").rglob("adapter_model.safetensors")
    sums = (
        sum(x.sum() for x in weights.values())
        for weights in (load_file(file), torch.load(kept)["state_dict"])
    )
    torch.testing.assert_close(*sums)


def test_the_learning_rate_monitor_logs_each_steps_rate(train, chat_task):
    monitor = callback("LearningRateMonitor", logging_interval="step")
    run = train(*chat_task, *monitor, "logger=csv", "lr=cosine", "sft.max_steps=2")
    rows = pd.read_csv(run.path / "csv" / "version_0" / "metrics.csv").dropna(subset="lr-AdamW")
    expected = {step["step"]: step["lr"] for step in run.steps()}
    assert dict(zip(rows["step"], rows["lr-AdamW"], strict=True)) == pytest.approx(expected)


@pytest.mark.slow
def test_two_ranks_stop_and_average_as_one_does(train, pair, chat_task, tmp_path):
    stopping = callback("EarlyStopping", monitor="val/reward", min_delta=9, patience=1)
    settings = (*chat_task, *AVERAGING, *stopping, "checkpoint.metric=last", "grpo.eval_every=1")
    settings += ("seed=1",)
    one, two = train(*settings), Run(tmp_path / "two")
    line = (*settings, "trainer=ddp", "logger=none", f"hydra.run.dir={two.path}")
    status, output = pair.run("train", *line)
    assert not status, output
    assert len(two.steps()) == 2
    torch.testing.assert_close(exported(two), exported(one), atol=1e-4, rtol=0)


def test_each_argument_of_the_trainer_is_taken_or_refused_with_a_reason():
    arguments = set(inspect.signature(Trainer).parameters) - set(Devices.model_fields)
    for name in arguments:
        with pytest.raises(UserError, match=f"Lightning's {name} has no place here: \\w"):
            composed(f"+trainer.{name}=1")


def test_detect_anomaly_reaches_the_trainer(chat_task, tmp_path):
    loss = "def f(x): return x.reduce((x.log_probs - x.log_probs.detach()).sqrt() * 0)"
    (tmp_path / "own.py").write_text(loss)
    line = (*chat_task, f"loss.name={tmp_path}/own.py:f", f"hydra.run.dir={tmp_path}/run")
    with (
        pytest.raises(RuntimeError, match="SqrtBackward0"),
        pytest.warns(match="traceback|Traceback"),
    ):
        command("train", *line, "+trainer.detect_anomaly=true", "logger=none")
