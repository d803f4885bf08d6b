import itertools

import pytest
import torch

from lever_grpo.training.module import StageModule
from tests.support.commands import Run, command, refusal

pytestmark = pytest.mark.slow

REWARD = """
from pathlib import Path

def flaky(completion_ids, trainer_state):
    phase = "validation" if len(completion_ids) == 1 else "training"
    if Path(__file__).with_name(f"{phase}{trainer_state.global_step}").exists():
        raise ConnectionError("reset")
    return [sum(ids) % 7 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the reward function, which fails while a file there names its phase and step."""
    folder = tmp_path_factory.mktemp("flaky")
    (folder / "flaky.py").write_text(REWARD)
    return folder


@pytest.fixture(scope="module")
def settings(chat_task, folder):
    reward = f"reward.functions=[{folder}/flaky.py:flaky]", "reward.retries=0"
    return (*chat_task, *reward, "grpo.eval_every=2", "grpo.prompts_per_step=3")


@pytest.fixture(scope="module")
def whole(train, settings):
    return train(*settings)


def saved_steps(folder, stage="grpo"):
    return torch.load(folder / "checkpoints" / f"{stage}.pt")["steps_done"]


@pytest.mark.parametrize("fault", ["training2", "validation1"])
def test_an_error_saves_first_and_says_how_to_resume(
    settings, whole, folder, tmp_path, fault, capsys
):
    (folder / fault).touch()
    message = refusal("train", *settings, "logger=none", f"hydra.run.dir={tmp_path}")
    (folder / fault).unlink()
    assert "ConnectionError(reset)" in message
    assert f"resume={tmp_path}" in capsys.readouterr().err
    assert saved_steps(tmp_path) == 2
    command("train", f"resume={tmp_path}")
    assert Run(tmp_path).untimed_steps() == whole.untimed_steps()
    assert Run(tmp_path).last_weights().equal(whole.last_weights())
    assert Run(tmp_path).summary["stages"] == whole.summary["stages"]


def test_a_reward_that_needs_a_missing_column_names_it(chat_task, tmp_path):
    (tmp_path / "r.py").write_text("def r(completions, truth, log_extra, scale=1):\n    pass\n")
    reward = f"reward.functions=[{tmp_path}/r.py:r]", "reward.retries=0"
    message = refusal("train", *chat_task, *reward, "logger=none", f"hydra.run.dir={tmp_path}/run")
    assert "The rows have no column truth. Add it" in message
    assert "on_error" not in message


def test_a_run_goes_on_past_a_step_whose_groups_are_all_skipped(train, settings, folder):
    (folder / "training1").touch()
    run = train(*settings, "reward.on_error=skip")
    (folder / "training1").unlink()
    assert run.summary["status"] == "finished"
    assert run.curve("reward/unscored") == [0, 1, 0]


@pytest.mark.parametrize(("crash_at", "saved"), [(2, 2), (3, None)])
def test_a_crash_saves_unless_a_batch_is_partly_trained_on(
    train, stored_task, tmp_path, monkeypatch, crash_at, saved
):
    update, calls = StageModule.optimize, itertools.count()

    def crash(*arguments):
        if next(calls) == crash_at:
            raise KeyError("planted")
        return update(*arguments)

    monkeypatch.setattr(StageModule, "optimize", crash)
    with pytest.raises(KeyError, match="planted"):
        train(*stored_task, "rce.epochs=0", "grpo.updates_per_rollout=2", folder=tmp_path)
    assert (saved_steps(tmp_path) if any(tmp_path.glob("checkpoints/grpo.pt")) else None) == saved
