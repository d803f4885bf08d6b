"""The trainer's side of one worker process, which it kills when a call outlasts its time limit.

All of it runs in the loop that tends the workers.
"""

import asyncio
import itertools
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import psutil

from lever_grpo.config import objects
from lever_grpo.workers import guard
from lever_grpo.workers.calls import Call, CallFailure
from lever_grpo.workers.main import HEADER, framed, not_sendable

_GRACE = 2.0  # seconds for a coroutine to be cancelled, or a worker to exit, before it is killed
_START = "import sys; sys.path[:] = {path!r}; from lever_grpo.workers.main import main; main({fd})"


class Interrupted(Exception):
    """A call has ended with its worker, through no fault of its own."""


class WorkerProcess:
    """One process, with the calls that it is making. At most one of them is not a coroutine."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            start = _START.format(path=list(map(str, sys.path)), fd=theirs.fileno())
            self._guard = subprocess.Popen(
                guard.guarded([sys.executable, "-c", start]),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.is_alive = True
        self.loaded: set[str] = set()  # the sources of code
        self.instances: set[int] = set()  # their numbers
        self.is_free = asyncio.Event()  # whether its main thread is
        self._numbers = itertools.count()
        self._pending: dict[int, tuple[Call, asyncio.Future[Any]]] = {}
        self._on_main_thread: int | None = None  # the number of a call
        self._writer: asyncio.StreamWriter | None = None
        self._listening = asyncio.create_task(self._listen(ours))

    async def begin(self, call: Call) -> asyncio.Future[Any]:
        """Send a call when the main thread is free, and return its future."""
        await self.is_free.wait()
        if not self.is_alive:
            raise Interrupted
        source = call.code.source
        is_new_object = source not in self.loaded and source.startswith(objects.PREFIX)
        given = {source.removeprefix(objects.PREFIX): call.code.value} if is_new_object else {}
        bare: Any = {"code": None, "instances": ()}
        numbers = [instance.number for instance in call.instances]
        try:
            content = cloudpickle.dumps((replace(call, **bare), source, numbers, given))
        except Exception as error:
            raise not_sendable(error) from None
        loop = asyncio.get_running_loop()
        number, future = next(self._numbers), loop.create_future()
        self._pending[number] = call, future
        self._on_main_thread = number
        self.is_free.clear()
        self._send("call", number, content)
        future.add_done_callback(partial(self._withdraw, number))
        if call.timeout:
            loop.call_later(call.timeout, self._enforce_limit, number)
        return future

    def forget(self, number: int) -> None:
        """Let the worker drop the instance with this number."""
        self.instances.discard(number)
        self._send("forget", number)

    def memory(self) -> int:
        """Return the bytes that the worker and its children hold."""
        with suppress(psutil.Error):
            processes = psutil.Process(self._guard.pid).children(recursive=True)
            return sum(process.memory_info().rss for process in processes)
        return 0

    async def stop(self) -> None:
        """Let the worker exit by itself, so that its files are flushed, or else kill it."""
        if self._writer and self.is_alive and not self._pending:
            self._writer.write_eof()
            await asyncio.wait([self._listening], timeout=_GRACE)
        self._kill()
        await self._listening

    def _send(self, kind: str, number: int, content: bytes | None = None) -> None:
        if self._writer and self.is_alive:
            self._writer.write(framed(kind, number, content))

    async def _listen(self, connection: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=connection)
        self.is_free.set()
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                [length] = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._receive(*pickle.loads(await reader.readexactly(length)))
        self._writer.close()
        has_crashed, self.is_alive = self.is_alive, False
        while self._guard.poll() is None:
            await asyncio.sleep(0.01)
        failure = _crash(self._guard.returncode)
        for number, (_, future) in self._pending.items():
            is_suspect = has_crashed and self._on_main_thread in (number, None)
            if not future.done():
                future.set_exception(failure if is_suspect else Interrupted())
        self._pending.clear()
        self.is_free.set()

    def _receive(self, kind: str, number: int, content: bytes) -> None:
        if number == self._on_main_thread:
            self._on_main_thread = None
            self.is_free.set()
        future = self._pending[number][1]
        if kind == "awaiting":
            self._withdraw(number, future)
            return
        del self._pending[number]
        if future.done():
            return
        try:
            value = pickle.loads(content)
        except Exception as error:  # as for an instance of the user's own class
            kind, value = "failed", CallFailure.of(error)
        if kind == "returned":
            future.set_result(value)
        else:
            future.set_exception(value)

    def _withdraw(self, number: int, future: asyncio.Future[Any]) -> None:
        """Have a call cancelled if its result is no longer wanted. A sync one has its own limit."""
        if future.cancelled() and number in self._pending:
            self._send("cancel", number)
            if number != self._on_main_thread or not self._pending[number][0].timeout:
                asyncio.get_running_loop().call_later(_GRACE, self._enforce_limit, number, True)

    def _enforce_limit(self, number: int, has_had_grace: bool = False) -> None:
        """Kill the worker if a call is still under way. A coroutine is first given time to end."""
        if number not in self._pending or not self.is_alive:
            return
        if number != self._on_main_thread and not has_had_grace:
            asyncio.get_running_loop().call_later(_GRACE, self._enforce_limit, number, True)
            return
        call, future = self._pending[number]
        if not future.done():
            future.set_exception(call.timed_out())
        self._kill()

    def _kill(self) -> None:
        self.is_alive = False
        self._guard.send_signal(guard.KILL)


def _crash(status: int) -> CallFailure:
    """Return the failure for a worker that ended by itself with this status."""
    with suppress(ValueError):
        cause = signal.Signals(status - 128).name
        return CallFailure(f"its process got {cause}", f"had its worker ended by {cause}", "crash")
    return CallFailure("its process exited", f"exited its worker with status {status}", "crash")
