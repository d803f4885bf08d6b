"""Calling one reward function as TRL would, and saying which row it was if that goes wrong."""

import asyncio
import inspect
import math
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from lever_grpo.errors import UserError
from lever_grpo.runtime import console


class Unscored:
    """A value that leaves its sample unscored, even where `None` would mean "does not apply"."""


Value = float | Unscored | None


@dataclass(frozen=True)
class Call:
    """Whole groups, side by side."""

    columns: Mapping[str, Sequence[Any]]  # each has a value for each completion
    shared: Mapping[str, Any]
    groups: Sequence[slice]
    wheres: Sequence[str]  # each group's row

    @property
    def size(self) -> int:
        return self.groups[-1].stop

    def only(self, index: int) -> "Call":
        span = self.groups[index]
        columns = {name: values[span] for name, values in self.columns.items()}
        return Call(columns, self.shared, [slice(0, span.stop - span.start)], [self.wheres[index]])


class _Fault(BaseException):
    """Not an Exception, so that a function's `except Exception` can't swallow its time limit."""


class RewardFunction:
    def __init__(self, name: str, function: Callable[..., Any], timeout: float | None) -> None:
        self.name = name
        self.function = function
        self.timeout = timeout
        parameters = inspect.signature(function).parameters
        takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        self._takes = None if takes_all else set(parameters)

    def __call__(self, call: Call) -> list[Value]:
        try:
            return self._values(call)
        except _Fault as fault:
            raise UserError(self._blame(call, fault)) from None

    def _blame(self, call: Call, fault: _Fault) -> str:
        """Try the groups one by one, to find the first that fails on its own."""
        where = "; ".join(call.wheres[:8])
        for index in range(len(call.groups)) if len(call.groups) > 1 else ():
            try:
                self._values(call.only(index))
            except _Fault as own:
                where, fault = call.wheres[index], own
                break
        return f"The reward function {self.name} {fault}, on {where}."

    def _values(self, call: Call) -> list[Value]:
        result = self._run({**{k: list(v) for k, v in call.columns.items()}, **call.shared})
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple):
            raise _Fault(f"returned a {type(result).__name__}, not a list")
        if len(result) != call.size:
            raise _Fault(f"returned {len(result)} values for {call.size} completions")
        return list(map(_checked, result))

    def _run(self, arguments: dict[str, Any]) -> Any:
        arguments = {k: v for k, v in arguments.items() if self._takes is None or k in self._takes}
        try:
            with self._time_limit():
                result = self.function(**arguments)
                return _finish(result) if inspect.iscoroutine(result) else result
        except UserError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = f" at {frames[-1].filename}:{frames[-1].lineno}" if len(frames) > 1 else ""
            raise _Fault(f"raised {type(error).__name__}({error}){place}") from None

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        """By a signal of its own, since maths checkers need the main thread and use SIGALRM."""
        if self.timeout is None:
            yield
            return
        late = f"took longer than reward.timeout={self.timeout:g} seconds"
        thread = threading.current_thread()
        can_stop = hasattr(signal, "SIGVTALRM") and thread is threading.main_thread()

        def stop(*_: object) -> None:
            raise _Fault(late)

        def alert() -> None:
            console.warn(f"The reward function {self.name} {late}.")  # compiled code may not stop
            if can_stop and thread.ident:
                signal.pthread_kill(thread.ident, signal.SIGVTALRM)

        before = signal.signal(signal.SIGVTALRM, stop) if can_stop else None
        timer = threading.Timer(self.timeout, alert)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if can_stop:
                signal.signal(signal.SIGVTALRM, before)


def _checked(value: Any) -> Value:
    if value is None or isinstance(value, Unscored):
        return value
    try:
        number = math.inf if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if math.isinf(number):
        raise _Fault(f"returned {repr(value)[:60]}, which is neither a finite number nor None")
    return None if math.isnan(number) else number


def _finish(coroutine: Any) -> Any:
    future = asyncio.run_coroutine_threadsafe(coroutine, _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, since async clients are tied to the loop that first used them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
