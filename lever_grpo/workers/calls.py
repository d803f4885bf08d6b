"""One call of the user's code, and how it is made wherever that code is.

A worker imports this module and those of the jobs, so none of them may import a model library.
"""

import asyncio
import inspect
import itertools
import threading
import traceback
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lever_grpo.config.functions import find_object
from lever_grpo.core.seeds import SeededGlobals
from lever_grpo.errors import UserError
from lever_grpo.runtime import secrets
from lever_grpo.workers.event_loop import event_loop

_NOT_THE_USERS = tuple(str(Path(x).parent) for x in (Path(__file__).parent, asyncio.__file__))
_SHOWN_FRAMES = 12
_drawing = threading.RLock()  # held by the one call whose state the global generators have


class CallFailure(Exception):
    """A user's function raised an error, crashed or timed out. Its text is for the policy."""

    def __init__(self, message: str, description: str, kind: str = "", trace: str = "") -> None:
        super().__init__(message, description, kind, trace)
        self.message = message
        self.description = description  # for the user; it completes "The tool ..."
        self.kind = kind  # the name of the error's class, "timeout" or "crash"
        self.trace = trace  # the user's own lines, to follow a message

    def __str__(self) -> str:
        return self.message

    @classmethod
    def of(cls, error: BaseException) -> "CallFailure":
        """Return the failure for an error that the function raised."""
        kind, text = type(error).__name__, secrets.message_of(error)
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        source = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        lines = "".join(traceback.format_list(own[-_SHOWN_FRAMES:])).rstrip()
        # The text of a `SystemExit` is its status, and a bare "0" would tell the policy nothing.
        message = text if isinstance(error, Exception) else f"{kind}({text})"
        trace = lines and f"\n{secrets.hidden(lines)}"
        failure = cls(message or kind, f"raised {kind}({text}){source}", kind, trace)
        failure.__cause__ = error  # for a debugger, where the call was made in the trainer
        return failure


class InstanceLost(CallFailure):
    """An instance died with its worker, and repeating its calls did not bring it back."""


class Code:
    """What a setting names, such as `FILE.py:NAME`. It is loaded by the process that calls it."""

    def __init__(self, source: str, value: Any = None) -> None:
        """Name some code. One of ours is given as its `value`."""
        self.source = source
        self._context = copy_context()  # which holds the objects that `fit` was given
        if value is not None:
            self.value = value

    @cached_property
    def value(self) -> Any:
        """The function, class or list of tools."""
        return self._context.run(find_object, self.source)


@dataclass(eq=False)
class Home:
    """The worker that some instances share, which is chosen at the first call to any of them."""

    worker: Any = None


@dataclass(eq=False)
class Instance:
    """An object of the user's that lasts from call to call. Its `value` stays in its worker."""

    home: Home = field(default_factory=Home)
    value: Any = None
    number: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True)
class Call:
    """A call of `job(code.value, *arguments, *instances)`, where `job` is a function of ours."""

    job: Callable[..., Any]
    code: Code
    arguments: tuple[Any, ...] = ()
    instances: tuple[Instance, ...] = ()
    convert: Callable[[Any], Any] | None = None  # makes the result plain data, or raises an error
    seed: tuple[object, ...] | None = None  # of the global random generators
    timeout: float | None = None  # in seconds
    setting: str = ""  # that gave the timeout
    needs_seed: bool = False  # whether it has to have that, even if other calls then wait
    changes_instance: bool = False
    is_repeatable: bool = True  # whether it is made again if another call gets its worker killed

    def timed_out(self) -> CallFailure:
        """Return the failure for outlasting the timeout."""
        seconds = f"{self.timeout:g} seconds"
        description = f"took longer than {self.setting}={seconds}"
        return CallFailure(f"no result within {seconds}", description, "timeout")


def perform(call: Call) -> Future[Any]:
    """Make a call on this thread. What it returns to be awaited goes on in the users' loop.

    The future has the result, a `CallFailure` or a `UserError`.
    """
    generators = None if call.seed is None else SeededGlobals(*call.seed)
    future = Future[Any]()
    try:
        with _as_failure(), _own_turn(generators):
            returned = call.job(call.code.value, *call.arguments, *call.instances)
        if inspect.isawaitable(returned):
            finishing = _finish(call, returned, generators)
            return asyncio.run_coroutine_threadsafe(finishing, event_loop("user"))
        future.set_result(_converted(call, returned))
    except (CallFailure, UserError) as failure:
        future.set_exception(failure)
    return future


async def _finish(call: Call, awaitable: Awaitable[Any], generators: SeededGlobals | None) -> Any:
    try:
        async with asyncio.timeout(call.timeout):
            with _as_failure():
                returned = await _in_own_turns(awaitable, generators)
    except TimeoutError:
        raise call.timed_out() from None
    return _converted(call, returned)


@types.coroutine
def _in_own_turns(
    awaitable: Awaitable[Any], generators: SeededGlobals | None
) -> Generator[Any, Any, Any]:
    """Await something, with the call's own random state whenever it runs."""

    async def as_coroutine() -> Any:
        return await awaitable

    coroutine = as_coroutine()
    resume: Callable[[Any], Any] = coroutine.send
    value: Any = None
    while True:
        with _own_turn(generators):
            try:
                awaited = resume(value)
            except StopIteration as stop:
                return stop.value
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as thrown:
            resume, value = coroutine.throw, thrown


@contextmanager
def _own_turn(generators: SeededGlobals | None) -> Iterator[None]:
    lock: AbstractContextManager[Any] = _drawing if generators else nullcontext()
    with lock, generators or nullcontext():
        yield


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except (CallFailure, UserError):
        raise
    except (Exception, SystemExit) as error:
        raise CallFailure.of(error) from error


def _converted(call: Call, returned: Any) -> Any:
    try:
        return call.convert(returned) if call.convert else returned
    except CallFailure:
        raise
    except Exception as error:  # even `str` runs the user's code
        problem = f"returned a {type(returned).__name__} that can't be used: {error}"
        raise CallFailure(problem, problem) from None
