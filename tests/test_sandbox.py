"""What a program in the sandbox can reach, and its limits. Every program here ends by itself."""

import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from lever_grpo import UserError
from lever_grpo.sandbox import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux")


def test_a_program_has_its_streams_its_status_and_a_scratch_folder():
    code = "import sys\nopen('a', 'w').write(input())\nprint(open('a').read()[::-1])\nexit('nö')"
    result = run_python(code, stdin="äbc\n")
    assert (result.stdout, result.stderr, result.status) == ("cbä\n", "nö\n", 1)
    assert not result.timed_out
    assert run_python("import os; print(os.listdir('.'))").stdout == "[]\n"
    assert run_python("import numpy; print(numpy.arange(4).sum())").stdout == "6\n"
    assert "line 2, in <module>\n    1 / 0" in run_python("pass\n1 / 0").stderr


def test_it_has_no_variables_no_files_of_ours_and_no_network(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "1")
    assert run_python("import os; print(dict(os.environ))").stdout == "{}\n"
    (tmp_path / "planted").touch()
    for path in (tmp_path / "planted", __file__, Path.home() / ".bashrc", "/etc/passwd", "/proc/1"):
        assert run_python(f"import os; print(os.path.exists({str(path)!r}))").stdout == "False\n"
    for folder in ("/", "/dev", Path(pytest.__file__).parent):
        assert "Read-only" in run_python(f"open('{folder}/planted', 'w')").stderr
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}, 1)"
        exec(connect)
        assert "ConnectionRefusedError" in run_python(connect).stderr


FORKS = "import os, time\nfor _ in range({}):\n    if not os.fork():\n        {}\n        break\n"


@pytest.mark.parametrize(
    ("limit", "code", "options"),
    [
        ("time", "import time; time.sleep(5)", {"timeout": 0.3}),
        ("memory", "x = b'1' * 80 * 2**20", {"memory_mb": 64}),
        ("memory", FORKS.format(3, "x = b'1' * 30 * 2**20") + "time.sleep(5)", {"memory_mb": 64}),
        ("processes", FORKS.format(6, "pass") + "time.sleep(5)", {"processes": 4}),
        ("output", "print('a' * 1100)", {"output_bytes": 1000}),
    ],
)
def test_a_program_is_stopped_at_each_limit(limit, code, options):
    result = run_python(code, **options)
    assert (result.limit, result.timed_out) == (limit, limit == "time")
    assert result.status != 0
    assert len(result.stdout) <= 1000


def test_the_scratch_folder_is_bounded_and_a_crash_is_a_status():
    fill = "for name in 'abc':\n    open(name, 'wb').write(bytes(30 * 2**20))"
    assert "No space left" in run_python(fill).stderr
    assert run_python("import ctypes; ctypes.string_at(0)").status == 128 + 11


def test_no_child_outlives_its_program():
    def sandboxed():
        lines = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
        return [line for line in lines if str(77 * 2**20) in line]

    daemon = "import os, time\nif not os.fork():\n    os.setsid()\n    time.sleep(20)"
    assert run_python(daemon, memory_mb=77).status == 0
    deadline = time.monotonic() + 10
    while sandboxed():
        assert time.monotonic() < deadline


@pytest.mark.parametrize("is_installed", [False, True])
def test_without_a_working_sandbox_nothing_runs(tmp_path, monkeypatch, is_installed):
    if is_installed:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(
        UserError, match="No permissions.*" * is_installed + "apt install bubblewrap"
    ):
        run_python(f"open('{tmp_path}/ran', 'w')")
    assert not (tmp_path / "ran").exists()
