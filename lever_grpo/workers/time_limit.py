"""Interrupting a user's function that runs for too long."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lever_grpo.runtime import console


@contextmanager
def time_limit(seconds: float, error: BaseException, warning: str) -> Iterator[None]:
    """Print the warning if the block outlasts the limit, and on the main thread raise the error.

    This uses SIGVTALRM, since maths checkers need the main thread and use SIGALRM themselves.
    """
    thread = threading.current_thread()
    can_interrupt = hasattr(signal, "SIGVTALRM") and thread is threading.main_thread()

    def on_signal(*_: object) -> None:
        raise error

    def on_timeout() -> None:
        console.warn(warning)  # since compiled code may not stop for the signal
        if can_interrupt and thread.ident:
            signal.pthread_kill(thread.ident, signal.SIGVTALRM)

    old_handler = signal.signal(signal.SIGVTALRM, on_signal) if can_interrupt else None
    timer = threading.Timer(seconds, on_timeout)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if can_interrupt:
            signal.signal(signal.SIGVTALRM, old_handler)
