"""Running Python that a model wrote, under bubblewrap.

A program has no network and no environment variables. Of the files, it can read Python's own and
the system's libraries, and write to a scratch folder in memory.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from tempfile import TemporaryFile
from typing import IO, Literal

import psutil

from lever_grpo.errors import UserError

__all__ = ["Result", "python", "run_python"]

Limit = Literal["time", "memory", "processes", "output"]

_SCRATCH = "/tmp/sandbox-scratch"  # not /tmp itself, where Python's own folders may be mounted
_SCRATCH_BYTES = 64 * 2**20
_KERNELS_REFUSALS: dict[str, Limit] = {"MemoryError": "memory", "BlockingIOError": "processes"}
_WATCH_EVERY = 0.05  # seconds
_INSTALL = (
    "Install bubblewrap 0.7 or later, on Linux: `apt install bubblewrap`, or without root "
    "`conda install -c conda-forge bubblewrap`. The system has to allow user namespaces."
)
# The program is emptied out of its file, which shows that the sandbox has started.
_START = """
import os, resource, site, sys
descriptor, memory, processes, file_size = map(int, sys.argv[1:5])
with open(descriptor, "r+b") as file:
    source = file.read().decode(errors="replace")
    file.truncate(0)
for name, most in ("DATA", memory), ("NPROC", processes), ("FSIZE", file_size), ("CORE", 0):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
os.environ.clear()
sys.path += sys.argv[5:]
sys.argv[:] = ["program.py"]
site.setquit()
program = sys.modules["__main__"] = type(sys)("__main__")

def show(kind, error, trace):
    import linecache, traceback
    linecache.cache["program.py"] = len(source), None, source.splitlines(True), "program.py"
    traceback.print_exception(kind, error, trace.tb_next)

sys.excepthook = show
exec(compile(source, "program.py", "exec"), vars(program))
"""


@dataclass(frozen=True)
class Result:
    """How a program ended. Its `status` is 0 only if it exited so, and within every limit."""

    stdout: str
    stderr: str
    status: int
    limit: Limit | None = None  # that it ran into

    @property
    def timed_out(self) -> bool:
        """Whether it was killed for its time."""
        return self.limit == "time"


def run_python(
    code: str,
    stdin: str = "",
    timeout: float = 10.0,
    *,
    memory_mb: int = 1024,
    processes: int = 32,
    output_bytes: int = 2**20,
) -> Result:
    """Run a program in the sandbox. The limits cover its children too, and each stream's output.

    Raises `UserError` if the sandbox can't start. The code is then not run at all.
    """
    if not (bubblewrap := shutil.which("bwrap")):
        raise UserError(f"Code that a model wrote runs only in the sandbox. {_INSTALL}")
    with ExitStack() as stack:
        source, given, stdout, stderr = (stack.enter_context(TemporaryFile()) for _ in range(4))
        for file, text in ((source, f"{code}\n"), (given, stdin)):
            file.write(text.encode(errors="replace"))
            file.seek(0)
        # The kernel's own count includes threads and bubblewrap, and does not bind root.
        tasks = 4 * processes + (os.cpu_count() or 1)
        limits = source.fileno(), memory_mb * 2**20, tasks, max(_SCRATCH_BYTES, output_bytes + 1)
        sandbox = subprocess.Popen(
            [bubblewrap, *_confined_python(), "-c", _START, *map(str, limits), *_packages()],
            stdin=given,
            stdout=stdout,
            stderr=stderr,
            env={},
            pass_fds=[source.fileno()],
        )
        try:
            limit = _watch(sandbox, timeout, memory_mb, processes, (stdout, stderr), output_bytes)
        finally:
            sandbox.kill()  # which ends its namespace, and so every process in that
            sandbox.wait()
        output, errors = (_text(file, output_bytes) for file in (stdout, stderr))
        if _size(source) and not limit:
            raise UserError(f"The sandbox did not start: {errors.strip()[-300:]}. {_INSTALL}")
    if sandbox.returncode and not limit:
        last_line = errors.rstrip().rpartition("\n")[2]
        limit = next((name for text, name in _KERNELS_REFUSALS.items() if text in last_line), None)
    return Result(output, errors, sandbox.returncode or int(limit is not None), limit)


async def python(code: str) -> str:
    """Run a Python program, and return what it prints.

    Args:
        code: The program.
    """
    result = await asyncio.to_thread(run_python, code)
    stopped = f"\nThe program was stopped at its limit of {result.limit}." * bool(result.limit)
    return (result.stdout + result.stderr + stopped).strip() or "It printed nothing."


def _watch(
    sandbox: subprocess.Popen[bytes],
    timeout: float,
    memory_mb: int,
    processes: int,
    streams: tuple[IO[bytes], ...],
    output_bytes: int,
) -> Limit | None:
    """Wait until a program ends or passes a limit, and return any such limit."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(subprocess.TimeoutExpired):
            sandbox.wait(_WATCH_EVERY)
        if max(map(_size, streams)) > output_bytes:
            return "output"
        if sandbox.returncode is not None:
            return None
        if time.monotonic() > deadline:
            return "time"
        inside = psutil.Process(sandbox.pid).children(recursive=True)
        if len(inside) > processes + 1:  # bubblewrap has one there itself
            return "processes"
        if sum(map(_resident_bytes, inside)) > memory_mb * 2**20:
            return "memory"


@cache
def _confined_python() -> list[str]:
    """Return bubblewrap's arguments, up to Python's own options."""
    executable = os.path.realpath(sys.executable)
    paths = sysconfig.get_paths(vars={"platbase": sys.base_exec_prefix})
    readable = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", executable]
    readable += [sysconfig.get_config_var("LIBDIR"), paths["stdlib"], paths["platstdlib"]]
    # Python finds its library from the executable's real place.
    places = dict.fromkeys(x for path in readable if path for x in (path, os.path.realpath(path)))
    return [
        *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *("--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--dev", "/dev"),
        *("--dir", _SCRATCH, "--chdir", _SCRATCH),
        *(word for path in (*places, *_packages()) for word in ("--ro-bind-try", path, path)),
        *("--remount-ro", "/dev", "--remount-ro", "/"),
        *(executable, "-I", "-S", "-u", "-X", "utf8"),
    ]


@cache
def _packages() -> list[str]:
    """Return the folders of the installed packages, which a program may import."""
    return sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):  # it may have just ended
        return int(process.memory_info().rss)
    return 0


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _text(file: IO[bytes], most_bytes: int) -> str:
    return os.pread(file.fileno(), most_bytes, 0).decode(errors="replace")
