"""Calling a user's tools and environments, which may raise or hang."""

import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from lever_grpo.config.environment import EnvironmentSettings
from lever_grpo.config.functions import describe_raised
from lever_grpo.runtime import secrets
from lever_grpo.workers import event_loop
from lever_grpo.workers.time_limit import time_limit

_Calls = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]  # None ends the thread


class CallFailure(BaseException):
    """A user's function raised an error or timed out. Its text is what the policy may read.

    It is not an Exception, so that the function's own `except Exception` can't swallow a timeout.
    """

    def __init__(self, message: str, description: str) -> None:
        super().__init__(message)
        self.description = description  # for the user; it completes "The tool ..."

    @classmethod
    def of(cls, error: BaseException) -> "CallFailure":
        """Return the failure for an error that the function raised."""
        # The text of a `SystemExit` is its status, and a bare "0" would tell the policy nothing.
        message = secrets.message_of(error)
        if not isinstance(error, Exception):
            message = f"{type(error).__name__}({message})"
        return cls(message or type(error).__name__, describe_raised(error, callers=1))


class Worker:
    """Makes one episode's calls, each within `environment.timeout`.

    Sync functions all run on one thread, since a database connection, say, is tied to its own. It
    is a daemon, unlike a pool's, so that a call that hangs does not keep the process from ending.
    """

    def __init__(self, settings: EnvironmentSettings) -> None:
        self.settings = settings
        self._calls: _Calls | None = None

    def call(self, function: Callable[[], Any]) -> Any:
        """Return what a sync or async function returns, or raise `CallFailure`."""
        if self.settings.concurrency:
            returned = self._result(self._submit(function))
        else:
            timeout = self._timeout()
            with time_limit(self.settings.timeout, timeout, f"A call {timeout.description}."):
                returned = _guarded(function)
        if inspect.isawaitable(returned):
            return self._result(event_loop.submit(_awaited(returned)))
        return returned

    def stop(self) -> None:
        """Let the thread end once it is free. A later call starts another."""
        if self._calls:
            self._calls.put(None)
        self._calls = None

    def _submit(self, function: Callable[[], Any]) -> Future[Any]:
        if self._calls is None:
            self._calls = SimpleQueue()
            threading.Thread(target=_serve, args=[self._calls], daemon=True).start()
        future = Future[Any]()
        self._calls.put((function, future))
        return future

    def _result(self, future: Future[Any]) -> Any:
        if wait([future], self.settings.timeout).not_done:
            future.cancel()
            self.stop()
            raise self._timeout()
        if isinstance(returned := future.result(), CallFailure):
            raise returned
        return returned

    def _timeout(self) -> CallFailure:
        seconds = f"{self.settings.timeout:g} seconds"
        return CallFailure(
            f"no result within {seconds}", f"took longer than environment.timeout={seconds}"
        )


def _serve(calls: _Calls) -> None:
    for function, future in iter(calls.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_result(CallFailure.of(error))


def _guarded(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except (Exception, SystemExit) as error:
        raise CallFailure.of(error) from None


async def _awaited(awaitable: Any) -> Any:
    """Return the result, or else the failure. A SystemExit that was raised would stop the loop."""
    try:
        return await awaitable
    except (Exception, SystemExit) as error:
        return CallFailure.of(error)
