"""Many requests to an OpenAI-compatible server, some of which may fail."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from lever_grpo.config.schema import Server
from lever_grpo.errors import Unscorable, UserError
from lever_grpo.runtime import console
from lever_grpo.runtime.extras import require

Item = TypeVar("Item")

_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


class Endpoint:
    """The client retries, and honours `Retry-After`. The key is read here and written nowhere."""

    def __init__(self, settings: Server, role: str) -> None:
        self.settings = settings
        self.role = role
        self.openai = require("openai", extra="endpoint")
        self._key = os.environ.get(settings.api_key_env)
        self.client = self.openai.OpenAI(
            base_url=settings.base_url,
            api_key=self._key or "none",
            timeout=settings.timeout,
            max_retries=settings.retries,
        )
        self._failures_in_a_row = 0

    def each(self, work: Callable[[Item], None], items: Sequence[Item]) -> None:
        """`work` stores its own reply, so an interruption loses none. Failures are counted."""
        failures = []
        pool = ThreadPoolExecutor(self.settings.concurrency)
        try:
            for future in as_completed([pool.submit(work, item) for item in items]):
                try:
                    future.result()
                    self._failures_in_a_row = 0
                except (self.openai.OpenAIError, *_MALFORMED) as error:
                    failures.append(error)
                    self._give_up_if_hopeless(error)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failures:
            console.warn(
                f"The {self.role} left {len(failures)} unscored: {self._describe(failures[-1])}"
            )

    def _give_up_if_hopeless(self, error: Exception) -> None:
        self._failures_in_a_row += 1
        refused = getattr(error, "status_code", None) in (401, 403, 404)
        # Time-outs end last, so a healthy server can give as many in a row as there are workers.
        if refused or self._failures_in_a_row >= max(3 * self.settings.concurrency, 16):
            raise (UserError if refused else Unscorable)(
                f"The {self.role} at {self.settings.base_url} keeps failing: "
                f"{self._describe(error)} What it has answered so far is cached."
            ) from None

    def _describe(self, error: Exception) -> str:
        text = (
            str(error).replace(self._key, "[key]") if self._key else str(error)
        )  # servers quote it
        lead = "its reply can't be read: " if isinstance(error, _MALFORMED) else ""
        return f"{lead}{text[:300].rstrip('.')}."
