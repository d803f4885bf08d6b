"""Making calls in the trainer's own process, where nothing but a coroutine can be stopped."""

import threading
import weakref
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from lever_grpo.runtime import console
from lever_grpo.workers.calls import Call, Home, perform

_Queue = SimpleQueue[tuple[Call, Future[Any]] | None]  # None ends the thread


class Inline:
    """Makes each call on the caller's thread, so sync functions take turns."""

    is_inline = True

    def submit(self, call: Call) -> Future[Any]:
        """Make a call, and return its future, which is done unless it is a coroutine's."""
        if call.timeout is None:
            return perform(call)
        warning = (
            f"{call.code.source} {call.timed_out().description}, and can't be stopped in the "
            "trainer's process. execution.isolation=process runs your own code where it can."
        )
        timer = threading.Timer(call.timeout, console.warn, [warning])
        timer.daemon = True
        timer.start()
        try:
            return perform(call)
        finally:
            timer.cancel()

    def close(self) -> None:
        """Do nothing, since there is no process to end."""


class Threads(Inline):
    """Makes up to `size` sync calls at once. One that times out is abandoned, and runs on.

    The calls of a home stay on one thread, since a database connection, say, is tied to its own.
    """

    is_inline = False

    def __init__(self, size: int) -> None:
        self._admission = threading.Semaphore(size)

    def submit(self, call: Call) -> Future[Any]:
        home = call.instances[0].home if call.instances else Home()
        if home.worker is None:
            home.worker = _Queue()
            # It is a daemon, so that a call that hangs does not keep the process from ending.
            threading.Thread(target=self._serve, args=[home.worker], daemon=True).start()
            weakref.finalize(home, home.worker.put, None)
        future = Future[Any]()
        home.worker.put((call, future))
        return future

    def _serve(self, queue: _Queue) -> None:
        while waiting := queue.get():
            self._make(*waiting)
            del waiting  # which would keep its home, and so this thread

    def _make(self, call: Call, future: Future[Any]) -> None:
        def abandon() -> None:
            for instance in call.instances:
                instance.home.worker = None
            with suppress(InvalidStateError):
                future.set_exception(call.timed_out())

        self._admission.acquire()
        future.add_done_callback(lambda _: self._admission.release())
        timer = threading.Timer(call.timeout or threading.TIMEOUT_MAX, abandon)
        timer.daemon = True
        timer.start()
        # Calls that run at once can't each have the global generators, so only a reset does.
        performed = perform(call if call.needs_seed else replace(call, seed=None))
        timer.cancel()
        performed.add_done_callback(partial(_pass_on, future))
        future.add_done_callback(lambda _: performed.cancel())


def _pass_on(future: Future[Any], done: Future[Any]) -> None:
    with suppress(InvalidStateError):
        if done.cancelled():
            future.cancel()
        elif error := done.exception():
            future.set_exception(error)
        else:
            future.set_result(done.result())
