"""The loop in which episodes run as coroutines, taking turns with the sampler on one thread.

It is not asyncio's, which can't run inside a notebook's own, and resumes coroutines in an order
that depends on timing. A run that repeats exactly needs a fixed one.
"""

import threading
import types
from collections.abc import Coroutine, Generator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from lever_grpo.engine.protocol import Sampler

Result = TypeVar("Result")


class _Wait(NamedTuple):
    future: Future[Any]
    is_call: bool = False  # of the user's code
    is_for_wave: bool = False


_Episode = Coroutine[_Wait, None, Any]


@types.coroutine
def result_of(future: Future[Result], is_call: bool = False) -> Generator[_Wait, None, Result]:
    """Let an episode await a future: the sampler's reply, or another coroutine's result."""
    yield _Wait(future, is_call)
    return future.result()


@types.coroutine
def next_wave() -> Generator[_Wait, None, None]:
    """Let an episode await the moment to ask for its next turn, which may be at once."""
    now = Future[None]()
    now.set_result(None)
    yield _Wait(now, is_for_wave=True)


class EpisodeLoop:
    """Steps a sampler, and resumes each coroutine when what it awaits has come.

    Beside a server, episodes go on during the update, unless their code `needs_main_thread`.
    """

    def __init__(self, sampler: Sampler[Any], needs_main_thread: bool) -> None:
        self.sampler = sampler
        self._has_background = sampler.has_own_weights and not needs_main_thread
        self._episodes: dict[Future[Any], tuple[_Episode, _Wait]] = {}  # by result, oldest first
        self._changed = threading.Event()
        self._background: threading.Thread | None = None

    def start(self, episode: Coroutine[Any, None, Result]) -> Future[Result]:
        """Run a coroutine up to its first wait. Cancelling its result closes it."""
        self.pause()
        result = Future[Result]()
        self._resume(result, episode)
        result.add_done_callback(self._drop)
        return result

    def wait(self, results: Sequence[Future[Result]], ahead: bool = False) -> list[Result]:
        """Return these results, or raise the first error among them and cancel the rest.

        With `ahead`, all that has been started goes on meanwhile, each episode at its own pace.
        Otherwise a sampler whose rounding repeats gets later turns in waves, so its batches do too.
        """
        self.pause()
        in_waves = not (ahead or self.sampler.has_own_weights)
        for result in results:
            result.add_done_callback(self._note_change)
        try:
            for result in results:
                while not result.done():
                    self._advance(ahead, in_waves)
                result.result()
        except BaseException:
            for result in results:
                result.cancel()
            raise
        finally:
            self.sampler.rest()
        if self._episodes and self._has_background:
            self._background = threading.Thread(target=self._advance_in_background, daemon=True)
            self._background.start()
        return [result.result() for result in results]

    def pause(self) -> None:
        """Stop the thread that keeps episodes going during the update, if there is one."""
        background, self._background = self._background, None
        if background:
            self._changed.set()
            background.join()

    def _advance_in_background(self) -> None:
        while self._background:
            self._advance(ahead=True, in_waves=False)

    def _advance(self, ahead: bool, in_waves: bool) -> None:
        """Step the sampler and resume what is ready. With no such work, wait for a change."""
        is_sampling = self.sampler.step(ahead)
        waits = {result: wait for result, (_, wait) in self._episodes.items()}
        is_wave_over = not (is_sampling or any(wait.is_call for wait in waits.values()))
        ready = [
            result
            for result, wait in waits.items()
            if wait.future.done() and (is_wave_over or not (in_waves and wait.is_for_wave))
        ]
        for result in ready:
            if result in self._episodes:  # unless an earlier one's failure has cancelled it
                self._resume(result, self._episodes[result][0])
        if not (is_sampling or ready):
            self._changed.wait()
            self._changed.clear()

    def _resume(self, result: Future[Any], episode: _Episode) -> None:
        try:
            wait = episode.send(None)
        except StopIteration as stop:
            result.set_result(stop.value)
        except Exception as error:
            result.set_exception(error)
        else:
            self._episodes[result] = episode, wait
            wait.future.add_done_callback(self._note_change)

    def _drop(self, result: Future[Any]) -> None:
        if result in self._episodes:
            episode, wait = self._episodes.pop(result)
            wait.future.cancel()
            episode.close()

    def _note_change(self, _: Future[Any]) -> None:
        self._changed.set()
