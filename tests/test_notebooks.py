import os
import shutil
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
SHOWS = {"first_run": "after GRPO", "stalled_run": "STOP dead_groups", "sweep": "advantage=rloo"}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copy(NOTEBOOKS / "tour.py", tmp_path)
    notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=tmp_path, timeout=300)
    outputs = [one for cell in notebook.cells for one in cell.get("outputs", [])]
    assert SHOWS[path.stem] in "".join(one.get("text", "") for one in outputs)
