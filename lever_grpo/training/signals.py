"""Delay of the signals that would end a run until the step's end, so it can be saved first."""

import os
import signal
import threading
from typing import Any, Self

from lever_grpo.errors import Outage, Unscorable
from lever_grpo.runtime import ranks, shutdown

# SLURM warns of pre-emption and of the time limit with a user signal, on which submitit requeues.
_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")


class HeldSignals:
    """A context that holds back termination signals until they are delivered, or until it exits.

    Only signals that have a handler are held. A second Ctrl-C is not held.
    """

    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [getattr(signal, name) for name in _SIGNALS if is_main and hasattr(signal, name)]
        handlers: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
        self._handlers = {
            number: handlers[number] for number in numbers if callable(handlers[number])
        }

    def __enter__(self) -> Self:
        self.hold()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        # A signal ends the wait for a server with an error, and still has to requeue the job.
        if error_type in (None, Unscorable, Outage):
            self.deliver(self.take())
        shutdown.held_signals.clear()

    def hold(self) -> None:
        """Install the handler that records signals in place of acting on them."""
        for number in self._handlers:
            signal.signal(number, self._hold_signal)

    def take(self) -> list[int]:
        """Return the signals that any rank has received, and forget them."""
        received, shutdown.held_signals = shutdown.held_signals, []
        return sorted({number for held in ranks.gather(lambda: received) for number in held})

    def deliver(self, numbers: list[int]) -> None:
        """Call the original handlers of these signals on rank 0. If one raises, all ranks end."""
        errors: list[BaseException] = []

        def handlers_raise() -> bool:
            try:
                for number in filter(self._handlers.__contains__, numbers):
                    self._handlers[number](number, None)
            except BaseException as error:
                errors.append(error)
            return bool(errors)

        if len(numbers) > 0 and ranks.on_rank_zero(handlers_raise):
            raise errors[0] if errors else SystemExit(0)

    def _hold_signal(self, number: int, _: object) -> None:
        """Record a signal. After Ctrl-C, restore its handler so that a second one acts at once."""
        shutdown.held_signals.append(number)
        if number == signal.SIGINT:
            signal.signal(number, self._handlers[number])
            if ranks.rank() == 0:
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to end at once.\n")
