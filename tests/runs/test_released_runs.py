"""A run folder of each kind, as released code wrote it. Never make them again.

Each lies beside its data and its model, with HERE in place of the folder's path.
"""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

import lever_grpo
from lever_grpo.data import files
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.migration import records
from tests.support.commands import Run, command
from tests.support.sweeps import sweep

RELEASED = Path(__file__).parents[1] / "released"
SWEEP = """experiment=custom reward.functions=[parity.py:even] data.max_val=2 data.max_test=2
    sampling.max_new_tokens=4 grpo.group_size=2 grpo.prompts_per_step=2 model.name=model
    data.train=alpaca.jsonl grpo.lr=0.01,0.02 grpo.max_steps=1 lora.r=2"""


@pytest.fixture
def released(tmp_path):
    """A function that returns a copy of the released folder with this name."""
    copy = shutil.copytree(RELEASED, tmp_path / "released")

    def released(name):
        for pattern in ("*.yaml", "*.json", "*.jsonl"):
            for path in (copy / name).rglob(pattern):
                path.write_text(path.read_text().replace("HERE", str(copy)))
        return Run(copy / name)

    return released


@pytest.mark.parametrize(
    "name",
    [
        *("selector", "labelled", "vqa", "chat", "math", "fairness", "video", "episodes"),
        *("defaults", "tiles", "sharded"),
        pytest.param("points", marks=pytest.mark.downloads),
        pytest.param("refine", marks=pytest.mark.downloads),
    ],
)
def test_it_scores_as_it_did_and_resumes_and_compares(released, name, tmp_path):
    run = released(name)
    scores, steps = run.summary["eval"]["grpo"], run.steps()
    command("evaluate", f"run={run.path}", f"hydra.run.dir={tmp_path}/scores")
    assert Run(tmp_path / "scores").summary["eval"]["grpo"] == pytest.approx(scores, abs=1e-5)
    command("compare", run.path, "--out", tmp_path)
    assert "There is one arm" in (tmp_path / "comparison.md").read_text()
    assert lever_grpo.load(run.path)
    last = run.summary["stages"]["grpo"]["steps"] + 1
    one_process = ["trainer=cpu"] * (name == "sharded")
    command("train", f"resume={run.path}", f"grpo.max_steps={last}", *one_process)
    assert run.steps()[:-1] == steps
    assert (run.summary["status"], run.summary["stages"]["grpo"]["steps"]) == ("finished", last)


@pytest.mark.parametrize("name", ["defaults", "tiles"])
def test_a_resumed_run_trains_under_the_defaults_that_it_started_with(released, name):
    run = released(name)
    steps, weights = run.untimed_steps(), run.last_weights()
    shutil.copy(run.path / "checkpoints" / "grpo-2.pt", run.path / "checkpoints" / "grpo.pt")
    for result in ("summary.json", "export"):
        files.remove(run.path / result)
    command("train", f"resume={run.path}")
    for step, expected in zip(run.untimed_steps(), steps, strict=True):
        assert {key: step[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(run.last_weights(), weights, atol=1e-4, rtol=0)


def test_a_sweep_goes_on_under_the_defaults_that_it_started_with(released, monkeypatch):
    folder = released("sweep").path
    monkeypatch.chdir(folder.parent)
    for path in folder.glob("*/config.yaml"):  # a checkout gives the files other times
        record = yaml.safe_load(path.read_text())
        record["files"] = {name: records._stamp(Path(name)) for name in record["files"]}
        path.write_text(yaml.safe_dump(record))
    before = Run(folder / "0").steps()
    rows = sweep(folder, *SWEEP.split(), "seed=0,1")
    assert [row["seeds"] for row in rows.values()] == ["2", "2"]
    assert Run(folder / "0").steps() == before
    assert not RunFolder(folder / "3").settings()["grpo"]["kl_bias_correction"]
