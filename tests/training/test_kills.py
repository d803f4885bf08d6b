"""Runs that get no chance to clean up, and disks that fill."""

import itertools
import json
import multiprocessing
import os
import random
import resource
import signal

import pytest

from lever_grpo.commands import training
from lever_grpo.data import files
from lever_grpo.runs.folder import RunFolder
from tests.support.commands import Run, command, refusal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*use of fork")]
OFTEN = ("checkpoint.every_seconds=0", "grpo.eval_every=2", "logger=none")


def status_of(work):
    """In a copy of this process, which has torch loaded."""
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(120)
    return process.exitcode


def die(*_):
    signal.raise_signal(signal.SIGKILL)


def killed_at_write(number, *line):
    """With that file half written."""
    flush, calls = files.flush, itertools.count()

    def cut(path):
        if next(calls) == number:
            if path.is_file():
                os.truncate(path, path.stat().st_size // 2)
            die()
        flush(path)

    def work():
        files.flush = cut
        command("train", *line)

    return status_of(work) == -signal.SIGKILL


def export_of(run):
    return {path.name: data for path, data in run.files().items() if "export" in path.parts}


def assert_same(resumed, whole):
    assert export_of(resumed) == export_of(whole)
    assert resumed.untimed_steps() == whole.untimed_steps()
    assert resumed.summary == whole.summary
    assert [*resumed.path.rglob(".*")] == []


@pytest.mark.parametrize("recipe", ["selector", "lora"])
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(
    train, text_task, chat_task, recipe, tmp_path
):
    """Its reward draws from the global generators, as a user's may."""
    (tmp_path / "own.py").write_text(
        "import random, numpy, torch\ndef f(completions, **_):\n"
        "    return [random.random() + numpy.random.rand() + torch.rand(()) for _ in completions]"
    )
    settings = {
        "selector": (*text_task, "rce.epochs=1", "grpo.epochs=2", "grpo.prompts_per_step=30"),
        "lora": (
            *chat_task,
            "sft.max_steps=4",
            "grpo.max_steps=6",
            f"reward.functions=[{tmp_path}/own.py:f]",
        ),
    }[recipe] + ("kl=adaptive", "lr=cosine", *OFTEN)
    whole, run, rng = train(*settings), Run(tmp_path / "run"), random.Random(0)
    assert killed_at_write(3, *settings, f"hydra.run.dir={run.path}")
    kills = 1
    while killed_at_write(rng.randint(2, 4 + kills), f"resume={run.path}"):
        kills += 1
    assert kills >= 5
    assert_same(run, whole)
    if recipe == "lora":
        targets = json.loads(export_of(run)["adapter_config.json"])["target_modules"]
        assert targets == sorted(targets)


def test_a_run_that_is_killed_while_it_loads_can_be_resumed(train, stored_task, tmp_path):
    def work():
        training.build_components = die
        train(*stored_task, folder=tmp_path)

    assert status_of(work) == -signal.SIGKILL
    command("train", f"resume={tmp_path}")
    assert_same(Run(tmp_path), train(*stored_task))


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, stored_task):
    settings = (*stored_task, "rce.epochs=0", *OFTEN)
    whole, run = (train(*settings, f"grpo.max_steps={steps}") for steps in (4, 2))
    checkpoint = run.path / "checkpoints" / "grpo.pt"
    before = checkpoint.read_bytes()

    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
        message = refusal("train", f"resume={run.path}", "grpo.max_steps=4")
        assert f"Can't write {checkpoint}" in message

    assert status_of(work) == 0
    assert checkpoint.read_bytes() == before
    command("train", f"resume={run.path}")
    assert export_of(run) == export_of(whole)
    assert run.untimed_steps() == whole.untimed_steps()


def test_a_run_that_is_still_going_is_not_resumed(finished):
    before = finished.files()
    with RunFolder(finished.path).locked():
        assert "still working" in refusal("train", f"resume={finished.path}")
    assert finished.files() == before
