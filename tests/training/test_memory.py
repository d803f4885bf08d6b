"""What a stage or a job has held is free before the next one needs the room."""

import gc
import weakref

import pytest

from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.training.module import StageModule
from lever_grpo.training.pipeline import Pipeline
from lever_grpo.training.validation import ValidationCallback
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
    held, alive, snapshot, fit = [], {}, StageModule.training_state, TrainStrategy.fit

    def noting(module):
        state = snapshot(module)
        held.extend(
            weakref.ref(moments["exp_avg"]) for moments in state["optimizer"]["state"].values()
        )
        return state

    def counting(strategy, module, callbacks, **options):
        alive[module.stage] = [reference() is not None for reference in held]
        assert isinstance(callbacks[1], ValidationCallback)  # it holds copies of the weights
        held.append(weakref.ref(callbacks[1]))
        fit(strategy, module, callbacks, **options)

    monkeypatch.setattr(StageModule, "training_state", noting)
    monkeypatch.setattr(TrainStrategy, "fit", counting)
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
