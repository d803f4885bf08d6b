"""One rank's requests to generate: held back while the weights change, and repeated if lost."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import NamedTuple

from lever_grpo.engine.vllm.client import Client, Json, Refused, ServerLost
from lever_grpo.engine.vllm.server import MAX_LOSSES, ORIGINAL, Keeper, Server
from lever_grpo.errors import Outage

_GENERATE = "/inference/v1/generate"
_WATCH_SECONDS = 2.0


class Served(NamedTuple):
    """The weights that a server holds."""

    label: str
    version: int


class Dispatcher:
    """Sends requests in their order, while it is open. It runs on the client's event loop."""

    def __init__(self, client: Client, server: Server) -> None:
        self.client = client
        self.server = server
        self.served: Served | None = None  # None while it is closed
        self._line = asyncio.Lock()  # whoever holds it is the next to be sent
        self._changed = asyncio.Event()
        self._in_flight = 0
        self._kind: Hashable = None  # of those in flight
        self._recovery: asyncio.Future[None] | None = None  # the latest

    async def open(self, served: Served) -> None:
        """Send requests from now on, for these weights."""
        self.served = served
        self._changed.set()

    async def close(self) -> None:
        """Wait until the requests so far are answered, and hold back all later ones."""
        if self.served:
            async with self._line:
                await self._until(lambda: not self._in_flight)
                self.served = None

    async def generate(
        self, body_for: Callable[[str], Json], at_once: int, kind: Hashable = None
    ) -> tuple[Json, int]:
        """Return the reply to the body that is made for the weights' label, and their version.

        The request is sent once fewer than `at_once` are in flight, and all of those are its kind.
        """
        async with self._turn(at_once, kind) as (label, version):
            is_adapter = self.server.needs.lora_rank > 0
            # The salt keeps the prefix cache of other weights out, whether or not it was cleared.
            body = body_for(label) | {"model": label if is_adapter else None, "cache_salt": label}
            for losses in range(1, MAX_LOSSES + 1):
                earlier = self._recovery
                try:
                    reply = await self.client.post_patiently(_GENERATE, body)
                    _check_provenance(reply, ORIGINAL if is_adapter else label)
                    return reply, version
                except (ServerLost, Refused) as error:
                    if isinstance(error, Refused) and error.status != 404:
                        raise  # and a 404 is what a restarted server says of our adapter
                    cause = self.server.describe_failure(error)
                if losses < MAX_LOSSES:
                    await self._recover(cause, label, earlier)
            raise self.server.given_up(cause)

    async def watch(self, keeper: Keeper) -> None:
        """Bring a lost server back for the other ranks, though this one may have no request."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if not self.served or self._in_flight:
                continue
            async with self._turn(1, None) as (label, _):
                earlier = self._recovery
                if not await asyncio.to_thread(keeper.holds, label):
                    cause = keeper.describe_failure(ServerLost("it no longer has the weights"))
                    try:
                        await self._recover(cause, label, earlier)
                    except Outage:  # which the ranks that wait for it will raise
                        return

    @asynccontextmanager
    async def _turn(self, at_once: int, kind: Hashable) -> AsyncIterator[Served]:
        def may_go() -> bool:
            has_room = self._in_flight < at_once and kind == self._kind
            return self.served is not None and (has_room or not self._in_flight)

        async with self._line:
            await self._until(may_go)
            self._in_flight += 1
            self._kind = kind
        try:
            assert self.served is not None
            yield self.served
        finally:
            self._in_flight -= 1
            self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _recover(self, cause: str, label: str, earlier: object) -> None:
        """Wait until the server is back. The requests that one loss has hit share a recovery."""
        if self._recovery is None or (self._recovery is earlier and self._recovery.done()):
            recovering = asyncio.to_thread(self.server.recover, cause, label)
            self._recovery = asyncio.ensure_future(recovering)
        await asyncio.shield(self._recovery)


def _check_provenance(reply: Json, label: str) -> None:
    """Raise `ServerLost` unless every choice is whole, and from weights with this label."""
    for choice in reply["choices"]:
        if choice["finish_reason"] not in ("stop", "length"):
            raise ServerLost(f"it ended a request with {choice['finish_reason']!r}")
        if (labels := {span["version"] for span in choice["weight_versions"]}) != {label}:
            raise ServerLost(
                f"it sampled with the weights {', '.join(sorted(labels))}, as it does after a "
                "restart or when another run loads its own"
            )
