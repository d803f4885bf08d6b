"""Rewards, tools and environments for workers to load. It imports no library, to start fast."""

import asyncio
import contextlib
import ctypes
import io
import os
import random
import subprocess
import sys
import time
from pathlib import Path


def _leave_children(note):
    """Start a child and a daemon, which end by themselves in a minute, and write down their ids."""
    sleeper = ["sleep", "60"]
    children = [subprocess.Popen(sleeper), subprocess.Popen(sleeper, start_new_session=True)]
    Path(note).write_text(" ".join(map(str, [os.getpid(), *(child.pid for child in children)])))


async def _block_the_loop():
    time.sleep(60)


def do(what: str, note: str = "") -> str:
    """Do something.

    Args:
        what: Its name.
        note: A file to write to.
    """
    if note:
        _leave_children(note)
    return {
        "pid": os.getpid,
        "draw": random.random,
        "hold the GIL": lambda: 9**9**9,
        "block the loop": _block_the_loop,
        "wait": lambda: asyncio.sleep(60),
        "crash": lambda: ctypes.string_at(0),
        "exit": lambda: sys.exit(0),
        "exit at once": lambda: os._exit(0),
    }[what]()


def echo(x: int, seconds: float = 0.0) -> str:
    """Print a number, and return what was printed.

    Args:
        x: The number.
        seconds: How long that takes.
    """
    with contextlib.redirect_stdout(io.StringIO()) as output:
        time.sleep(seconds)
        print(x, end="")
    return output.getvalue()


def meet(folder: str) -> int:
    """Wait until four processes are here, and return how many there are.

    Args:
        folder: Where they meet.
    """
    Path(folder, str(os.getpid())).touch()
    while len([*Path(folder).iterdir()]) < 4:
        time.sleep(0.01)
    return len([*Path(folder).iterdir()])


class Tally:
    def __init__(self):
        self.total = 0

    async def reset(self):
        await asyncio.sleep(0.01)
        self.secret = random.randrange(10**6)
        return f" Secret {self.secret}."

    def add(self, n: int) -> int:
        """Add to the total.

        Args:
            n: A number. One below 0 never returns.
        """
        while n < 0:
            pass
        self.total += n
        return self.total

    def get_reward(self):
        return self.total


class Forgetful(Tally):
    def reset(self):
        return f" Process {os.getpid()}."


class Slow:
    def reset(self):
        pass

    def on_reply(self, messages):
        time.sleep(0.5)

    def get_reward(self):
        return os.getpid()


def totals(environments, log_metric):
    log_metric("pid", os.getpid())
    return [each.total for each in environments]


def inspecting(completion_ids, answer, trainer_state, log_metric, log_extra, **columns):
    columns["prompts"][0].clear()
    log_metric("pid", os.getpid())
    log_metric("step", trainer_state.global_step)
    log_extra("own", [Tally() for _ in answer])
    return [random.random() for _ in completion_ids]


def _helper(answer):
    return 1 / (answer % 2)


def failing(answer, how):
    if how[0] == "raise":
        return list(map(_helper, answer))
    return [1.0] * len(answer) if answer[0] % 2 else do(how[0])


def noting(answer, note):
    Path(note[0]).touch()
    return [0.0] * len(answer)
