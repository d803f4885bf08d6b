import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from lever_grpo.config.functions import find


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def test_a_files_function_reaches_a_spawned_worker(tmp_path):
    (tmp_path / "pooled.py").write_text("def size(text):\n    return len(text)\n")
    size = find(f"{tmp_path}/pooled.py:size")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(size, "abc").result() == 3


def test_files_of_one_name_stay_apart_and_replace_no_module(tmp_path):
    paths = [tmp_path / name for name in ("a/twin.py", "b/twin.py", "c/json.py", "d/v1.2.py")]
    for number, path in enumerate(paths):
        path.parent.mkdir()
        path.write_text(f"def number():\n    return {number}\n")
    assert [find(f"{path}:number")() for path in paths * 2] == [0, 1, 2, 3] * 2
    assert not hasattr(sys.modules["json"], "number")


def test_a_file_that_is_edited_in_one_process_runs_its_new_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for number in (1, 2):  # of one length, and within a second, which would fool Python's cache
        (tmp_path / "edited.py").write_text(f"def number():\n    return {number}\n")
        assert find(f"{tmp_path}/edited.py:number")() == number
