"""Event loops in threads of their own: one for users' coroutines, and one that tends workers."""

import asyncio
import os
import threading
from contextlib import suppress
from functools import cache
from typing import Literal

_starting = threading.RLock()  # a finaliser may ask for a loop at any time


def event_loop(owner: Literal["user", "workers"]) -> asyncio.AbstractEventLoop:
    """Return a running loop. Users have only one, since an async client is tied to its first."""
    with _starting:
        return _started_loop(owner)


@cache
def _started_loop(owner: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit):  # which fails the task that raised it, and no other
                loop.run_forever()

    threading.Thread(target=run, name=f"{owner} loop", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_started_loop.cache_clear)  # whose threads stay behind
