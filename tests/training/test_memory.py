"""What a stage or a job has held is free before the next one needs the room."""

import gc
import weakref

import pytest

from lever_grpo.training.best_weights import BestWeights
from lever_grpo.training.pipeline import Pipeline
from lever_grpo.training.trainer import StageTrainer
from tests.support.commands import command


@pytest.fixture
def uncollected():
    """The collector may not run for hours, since it counts objects and not their bytes."""
    gc.disable()
    yield
    gc.enable()


def test_grpo_starts_without_pretrainings_moments_and_copies(
    train, stored_task, monkeypatch, uncollected
):
    held, alive, snapshot, fit = [], {}, StageTrainer.checkpoint, StageTrainer.fit_stage

    def noting(trainer):
        state = snapshot(trainer)
        held.extend(
            weakref.ref(moments["exp_avg"]) for moments in state["optimizer"]["state"].values()
        )
        return state

    def counting(trainer):
        alive[trainer.module.stage] = [reference() is not None for reference in held]
        [best] = [weakref.ref(x) for x in trainer.callbacks if isinstance(x, BestWeights)]
        held.append(best)  # which holds copies of the weights
        fit(trainer)

    monkeypatch.setattr(StageTrainer, "checkpoint", noting)
    monkeypatch.setattr(StageTrainer, "fit_stage", counting)
    train(*stored_task, "rce.epochs=1", "grpo.max_steps=1")
    assert len(alive["grpo"]) > 1
    assert not any(alive["grpo"])


def test_a_job_that_ran_out_of_memory_leaves_its_policy_to_no_other(
    stored_task, tmp_path, monkeypatch, capsys
):
    policies, alive = [], []

    def fails(pipeline, stages):
        alive.extend(reference() is not None for reference in policies)
        policies.append(weakref.ref(pipeline.context.policy))
        raise MemoryError("planted")

    monkeypatch.setattr(Pipeline, "run", fails)
    line = ("--multirun", "seed=0,1", *stored_task, "logger=none", f"hydra.sweep.dir={tmp_path}")
    with pytest.raises(MemoryError):
        command("train", *line)
    assert alive == [False]
    assert capsys.readouterr().err.count('raise MemoryError("planted")') == 2
