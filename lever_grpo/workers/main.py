"""A worker's own side: it reads calls from the trainer, makes them, and sends back their results.

Calls begin on the main thread, one at a time, so each may use signals and redirect its output.
"""

import pickle
import socket
import struct
import sys
import threading
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from lever_grpo.config.objects import providing
from lever_grpo.errors import UserError
from lever_grpo.workers.calls import CallFailure, Code, Instance, perform
from lever_grpo.workers.guard import outlast_schedulers_signals

HEADER = struct.Struct("!Q")  # a message's length


def framed(*message: Any) -> bytes:
    """Return a message as it is sent: its kind, the number of its call, and any content."""
    data = pickle.dumps(message)
    return HEADER.pack(len(data)) + data


class Worker:
    """Serves the trainer at the other end of a socket, until that closes it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._calls = SimpleQueue[tuple[int, bytes] | None]()
        self._awaited: dict[int, Future[Any]] = {}
        self._instances: dict[int, Instance] = defaultdict(Instance)
        self._code = cache(Code)

    def serve(self) -> None:
        """Make each call as it arrives."""
        threading.Thread(target=self._listen, daemon=True).start()
        for number, content in iter(self._calls.get, None):
            future = self._awaited[number] = self._begin(content)
            if not future.done():
                self._send(framed("awaiting", number, None))
            future.add_done_callback(partial(self._reply, number))

    def _begin(self, content: bytes) -> Future[Any]:
        try:
            call, source, numbers, given = pickle.loads(content)
        except Exception as error:
            failed = Future[Any]()
            failed.set_exception(not_sendable(error))
            return failed
        with providing(given):
            code = self._code(source)
        instances = tuple(self._instances[number] for number in numbers)
        return perform(replace(call, code=code, instances=instances))

    def _listen(self) -> None:
        with self._connection.makefile("rb") as stream:
            while header := stream.read(HEADER.size):
                kind, number, content = pickle.loads(stream.read(*HEADER.unpack(header)))
                if kind == "call":
                    self._calls.put((number, content))
                elif kind == "forget":
                    self._instances.pop(number, None)
                elif future := self._awaited.get(number):
                    future.cancel()
        self._calls.put(None)

    def _reply(self, number: int, future: Future[Any]) -> None:
        del self._awaited[number]
        error = (
            CallFailure("cancelled", "was cancelled") if future.cancelled() else future.exception()
        )
        try:
            content = pickle.dumps(error or future.result())
        except Exception as problem:
            error = CallFailure.of(problem)
            content = pickle.dumps(error)
        sys.stdout.flush()
        self._send(framed("failed" if error else "returned", number, content))

    def _send(self, message: bytes) -> None:
        with self._sending:
            self._connection.sendall(message)


def not_sendable(error: Exception) -> UserError:
    """Return the error for a function or a row that can't be copied to a worker."""
    return UserError(
        f"A function or a row can't be copied to a worker: {error}. "
        "execution.isolation=none runs your code in the trainer."
    )


def main(descriptor: int) -> None:
    """Serve the socket that this process has inherited."""
    outlast_schedulers_signals()
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    Worker(connection).serve()
