import os
import shutil
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support.commands import Run

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.fixture
def printed_by(tmp_path, monkeypatch):
    def run(name):
        notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
        cells = nbclient.execute(notebook, cwd=tmp_path, timeout=300).cells
        return "".join(one.get("text", "") for cell in cells for one in cell.get("outputs", []))

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copy(NOTEBOOKS / "tour.py", tmp_path)
    return run


def test_in_the_first_run_the_real_reader_and_encoder_learn(printed_by, tmp_path):
    assert "after GRPO" in printed_by("first_run")
    scores = Run(tmp_path / "outputs" / "first").summary["eval"]
    found = {entry: one["accuracy"] for entry, one in scores.items()}
    assert found["start"] == found["similarity"]
    assert found["grpo"] > max(found["similarity"], found["random"]) + 0.2


@pytest.mark.parametrize(
    ("name", "shown"), [("stalled_run", "STOP dead_groups"), ("sweep", "advantage=rloo")]
)
def test_a_notebook_shows_what_it_is_about(printed_by, name, shown):
    assert shown in printed_by(name)
