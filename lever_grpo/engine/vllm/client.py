"""HTTP requests to a vLLM server, many at a time, that notice when it has died or hangs."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from itertools import islice
from typing import Any

import httpx
from anyio.from_thread import BlockingPortal, start_blocking_portal

from lever_grpo.errors import UserError

Json = dict[str, Any]

_POLL_SECONDS = 5.0
_TOKEN_COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")


class ServerLost(Exception):
    """The server has died, hangs, or no longer has our weights. The message says which."""


class Refused(UserError):
    """The server is up, and has turned a request down."""

    def __init__(self, url: str, response: httpx.Response) -> None:
        super().__init__(f"vLLM at {url} refuses {response.url.path}: {response.text[:500]}")
        self.status = response.status_code


class Client:
    """Sends requests from an event loop in another thread, so that they can be cancelled."""

    def __init__(self, url: str, timeout: float, portal: BlockingPortal) -> None:
        self.url, self.timeout, self._portal = url, timeout, portal
        key = os.environ.get("VLLM_API_KEY")
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy can't reach loopback, or a node of the cluster
        )

    def get(self, route: str, timeout: float | None = None) -> httpx.Response:
        """Return the reply to a GET request."""
        return self._portal.call(self._send, "GET", route, None, timeout or self.timeout)

    def post(self, route: str, body: Json | None = None) -> httpx.Response:
        """Return the reply to a POST request."""
        return self._portal.call(self._send, "POST", route, body, self.timeout)

    def is_healthy(self) -> bool:
        """Say whether the server and its engine are up."""
        try:
            self.get("/health", min(self.timeout, _POLL_SECONDS))
        except ServerLost:
            return False
        return True

    def post_all(
        self, route: str, indices: Iterable[int], body_of: Callable[[int], Json], at_once: int
    ) -> Iterator[tuple[int, Json]]:
        """Post each index's body, and yield the indices with their replies as those arrive.

        A long answer may take any time, so the server counts as hung only when it has written no
        token for `timeout` seconds.
        """
        waiting, sent = iter(indices), dict[Future[httpx.Response], int]()
        progressed_at, tokens = time.monotonic(), None
        try:
            while True:
                for index in islice(waiting, at_once - len(sent)):
                    request = "POST", route, body_of(index), None
                    sent[self._portal.start_task_soon(self._send, *request)] = index
                if not sent:
                    return
                done, _ = wait(sent, min(self.timeout / 4, _POLL_SECONDS), FIRST_COMPLETED)
                for future in done:
                    yield sent.pop(future), future.result().json()
                if done or tokens != (tokens := self._tokens_processed()):
                    progressed_at = time.monotonic()
                elif time.monotonic() - progressed_at > self.timeout:
                    raise ServerLost(f"it has written nothing for {self.timeout:g} s")
        finally:
            for future in sent:
                future.cancel()

    def _tokens_processed(self) -> list[str]:
        """Return the server's counters of tokens, as the lines of its metrics that hold them."""
        lines = self.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith(_TOKEN_COUNTERS)]

    async def _send(
        self, method: str, route: str, body: Json | None, timeout: float | None
    ) -> httpx.Response:
        try:
            response = await self._http.request(method, route, json=body, timeout=timeout)
        except httpx.TransportError as error:
            raise ServerLost(str(error) or type(error).__name__) from None
        if response.is_server_error:
            raise ServerLost(f"status {response.status_code} {response.text[:300]}".strip())
        if response.is_error:
            raise Refused(self.url, response)
        return response


@contextmanager
def connect(url: str, timeout: float) -> Iterator[Client]:
    """Yield a client of the server at `url`, and cancel whatever it still waits for at the end."""
    with start_blocking_portal() as portal:
        try:
            yield Client(url, timeout, portal)
        finally:
            portal.call(portal.stop, True)
