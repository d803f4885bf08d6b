"""A process between the run and a command, which kills all of the command when the run is gone.

A run that gets SIGKILL can't end its children itself. This file imports nothing of ours, so that it
starts at once.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

KILL = signal.SIGHUP  # asks a guard to kill its command
_MARK = "LEVER_GRPO_GUARD"  # a variable by which processes that left the command's group are found


def guarded(command: Sequence[str]) -> list[str]:
    """Return the command line that runs a command under a guard, as a child of this process."""
    return [sys.executable, "-I", __file__, str(os.getpid()), *command]


def outlast_schedulers_signals() -> None:
    """Survive what a scheduler sends to a whole job, since the run has yet to finish its step."""
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # children would inherit SIG_IGN


def _guard(parent: int, command: Sequence[str]) -> int:
    """Run the command, and return its status as a shell would, once nothing of it is left."""
    asked_to_kill = []
    signal.signal(KILL, lambda *_: asked_to_kill.append(True))
    outlast_schedulers_signals()
    mark = f"{os.getpid()} {time.time_ns()}"
    environment = os.environ | {_MARK: mark}
    child = subprocess.Popen(command, env=environment, close_fds=False, start_new_session=True)
    while os.getppid() == parent and child.poll() is None and not asked_to_kill:
        time.sleep(0.05)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)

    import psutil

    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(_MARK) == mark:
            with suppress(psutil.Error):
                process.kill()
    status = child.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    try:
        sys.exit(_guard(int(sys.argv[1]), sys.argv[2:]))
    except OSError as error:
        sys.exit(str(error))
