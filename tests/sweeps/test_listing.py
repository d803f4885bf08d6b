"""The command `status`."""

import json
import os

import pytest

from lever_grpo.runs.folder import RunFolder
from lever_grpo.sweeps.listing import status_table
from tests.support.commands import refusal
from tests.support.planted_runs import write_arm


@pytest.fixture
def sweep(tmp_path):
    """Four jobs: one took 100 s, one has 30 steps of 2 s left, and two have not begun."""
    folder = tmp_path / "multirun" / "s"
    write_arm(folder, "a", [60, 60])
    (folder / "multirun.yaml").touch()
    (folder / "sweep.json").write_text(json.dumps({"jobs": dict.fromkeys("abcd")}))
    for name, seconds in {"config.yaml": 1000, "summary.json": 1100}.items():
        os.utime(folder / "a,seed=0" / name, (seconds, seconds))
    unfinished = RunFolder(folder / "a,seed=1")
    unfinished.forget_summary()
    unfinished.write_progress("grpo", 50)
    return folder


def test_a_sweep_and_its_jobs_have_their_state_and_time_left(sweep, tmp_path):
    with RunFolder(sweep / "a,seed=1").locked():
        _, whole, finished, running = status_table([sweep])
    assert whole[1:] == ["running", "jobs: 1 finished, 1 running, 2 waiting", "0:04:20"]
    assert finished[1:] == ["finished", "grpo: test accuracy 60.0", ""]
    assert running[1:] == ["running", "GRPO step 20 of 50", "0:01:00"]
    assert [row[:2] for row in status_table([tmp_path])[1:]] == [[str(sweep), "interrupted"]]


def test_a_numbered_job_is_listed_with_its_arm_and_seed(sweep):
    (sweep / "a,seed=0").rename(sweep / "0")
    (sweep / "sweep.json").write_text(json.dumps({"jobs": {"0": ["grpo.lr=0.1", 7]}}))
    assert status_table([sweep])[2][0] == f"{sweep / '0'} (grpo.lr=0.1, seed 7)"


def test_a_copied_job_is_taken_to_last_as_long_as_its_steps(sweep):
    os.utime(sweep / "a,seed=0" / "config.yaml", (1100, 1100))
    assert status_table([sweep])[1][3] == "0:02:20"  # 60 s, and two jobs of 20 steps of 2 s


def test_without_a_folder_it_looks_where_runs_are_put(sweep, tmp_path, monkeypatch):
    for folder in (".", "outputs/monday", "tests/fixtures"):
        write_arm(tmp_path / folder, "b", [60])
    (tmp_path / "notes.txt").touch()
    monkeypatch.chdir(tmp_path)
    listed = [row[0] for row in status_table([])[1:]]
    assert listed == ["b,seed=0", "multirun/s", "outputs/monday/b,seed=0"]


def test_a_folder_of_other_files_has_no_runs(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert "There are no runs or sweeps" in refusal("status", tmp_path)
