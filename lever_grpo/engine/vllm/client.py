"""HTTP requests to a vLLM server, many at a time, that notice when it has died or hangs."""

import asyncio
import ipaddress
import time
from collections.abc import Iterator
from contextlib import contextmanager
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

    def __init__(self, url: str, key: str | None, timeout: float, portal: BlockingPortal) -> None:
        self.url = url
        self.key = key
        self.timeout = timeout
        self.portal = portal
        self._progressed_at = 0.0
        self._counters: list[str] = []
        self._poll: tuple[float, asyncio.Future[None]] | None = None  # the latest, with its time
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy can't reach loopback, or a node of the cluster
        )

    def get(self, route: str, timeout: float | None = None) -> httpx.Response:
        """Return the reply to a GET request."""
        return self.portal.call(self._send, "GET", route, None, timeout or self.timeout)

    def post(self, route: str, body: Json | None = None) -> httpx.Response:
        """Return the reply to a POST request."""
        return self.portal.call(self._send, "POST", route, body, self.timeout)

    def is_healthy(self) -> bool:
        """Say whether the server and its engine are up."""
        try:
            self.get("/health", min(self.timeout, _POLL_SECONDS))
        except ServerLost:
            return False
        return True

    async def post_patiently(self, route: str, body: Json) -> Json:
        """Return the reply to a POST request that may take any time.

        The server counts as hung only when it has written no token for `timeout` seconds.
        """
        sent_at = time.monotonic()
        interval = min(self.timeout / 4, _POLL_SECONDS)
        sending = asyncio.ensure_future(self._send("POST", route, body, None))
        try:
            while True:
                await asyncio.wait([sending], timeout=interval)
                if sending.done():
                    self._progressed_at = time.monotonic()
                    return dict(sending.result().json())
                await self._look_for_progress(interval)
                if time.monotonic() - max(sent_at, self._progressed_at) > self.timeout:
                    raise ServerLost(f"it has written nothing for {self.timeout:g} s")
        finally:
            sending.cancel()

    async def _look_for_progress(self, interval: float) -> None:
        """Read the server's counters of tokens, once in an interval for all who wait."""

        async def poll() -> None:
            metrics = await self._send("GET", "/metrics", None, self.timeout)
            counters = [x for x in metrics.text.splitlines() if x.startswith(_TOKEN_COUNTERS)]
            if counters != self._counters:
                self._counters = counters
                self._progressed_at = time.monotonic()

        now = time.monotonic()
        if self._poll is None or (self._poll[1].done() and now - self._poll[0] >= interval):
            self._poll = now, asyncio.ensure_future(poll())
        await asyncio.shield(self._poll[1])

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


def is_loopback(url: str) -> bool:
    """Say whether an address means the machine on which it is used."""
    host = httpx.URL(url).host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


@contextmanager
def connect(url: str, key: str | None, timeout: float) -> Iterator[Client]:
    """Yield a client of the server at `url`, and cancel whatever it still waits for at the end."""
    with start_blocking_portal() as portal:
        try:
            yield Client(url, key, timeout, portal)
        finally:
            portal.call(portal.stop, True)
