"""The event loop on which users' async reward functions, tools and environments run."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any

_starting = threading.Lock()


def submit(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
    """Start a coroutine on the shared loop. Cancelling its future cancels it."""
    with _starting:
        return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


def run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine on the shared loop, and wait for its result."""
    future = submit(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop, which runs in its own thread.

    There is only one, since an async client is tied to the loop that first used it.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
