"""A run folder of each kind, in format 1, as released code wrote it. Never make them again.

Each lies beside its data and its model, with HERE in place of the folder's path.
"""

import shutil
from pathlib import Path

import pytest

from tests.support.commands import Run, command

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(
    params=[
        "selector",
        "labelled",
        "vqa",
        "chat",
        "math",
        "fairness",
        "video",
        "episodes",
        pytest.param("points", marks=pytest.mark.downloads),
        pytest.param("refine", marks=pytest.mark.downloads),
    ]
)
def run(request, tmp_path):
    copy = shutil.copytree(RELEASED, tmp_path / "released")
    for name in ("*.yaml", "*.json", "*.jsonl"):
        for path in (copy / request.param).rglob(name):
            path.write_text(path.read_text().replace("HERE", str(copy)))
    return Run(copy / request.param)


def test_it_scores_as_it_did_and_resumes_and_compares(run, tmp_path):
    scores, steps = run.summary["eval"]["grpo"], run.steps()
    command("evaluate", f"run={run.path}", f"hydra.run.dir={tmp_path}/scores")
    assert Run(tmp_path / "scores").summary["eval"]["grpo"] == pytest.approx(scores, abs=1e-5)
    command("compare", run.path, "--out", tmp_path)
    assert "There is one arm" in (tmp_path / "comparison.md").read_text()
    command("train", f"resume={run.path}", "grpo.max_steps=3")
    assert run.steps()[:-1] == steps
    assert (run.summary["status"], run.summary["stages"]["grpo"]["steps"]) == ("finished", 3)
