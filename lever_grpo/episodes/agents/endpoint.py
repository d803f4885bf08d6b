"""The OpenAI-compatible server on loopback, which hands each request to its rollout."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from lever_grpo.episodes.agents.chat_api import MODEL, ApiError, ChatRequest, completion, events

MAX_BODY_BYTES = 8 * 2**20
_ENDED = ApiError("This key belongs to no rollout that is under way.", "invalid_api_key", 401)


class Session:
    """One rollout's key, and what has come for it: requests, and then the end of its agent."""

    def __init__(self) -> None:
        self.key = f"sk-{secrets.token_hex(16)}"
        self._lock = threading.Lock()
        self._events: list[Future[Any]] = [Future()]  # the last is still to come
        self._taken = 0
        self._is_open = True

    def put(self, event: Any) -> bool:
        """Add an event from any thread, and say whether the rollout is still there for it."""
        with self._lock:
            if is_wanted := self._is_open and self._events[-1].set_running_or_notify_cancel():
                self._events.append(Future())
                self._events[-2].set_result(event)
            self._is_open = is_wanted
        return is_wanted

    def next_event(self, timeout: float) -> Future[Any]:
        """Return the future of the next event, which is None if none comes in time."""
        with self._lock:
            event = self._events[self._taken]
            self._taken += 1
        timer = threading.Timer(timeout, lambda: event.done() or self.put(None))
        timer.daemon = True
        timer.start()
        event.add_done_callback(lambda _: timer.cancel())
        return event

    def close(self) -> None:
        """Refuse the requests that have no answer yet."""
        with self._lock:
            self._is_open = False
        for event in self._events[:-1]:
            if isinstance(request := event.result(), ChatRequest) and not request.reply.done():
                request.reply.set_exception(_ENDED)


class Endpoint:
    """Serves chat completions in a thread of its own, from its first session until it is closed."""

    def __init__(self) -> None:
        self.url = ""
        self._sessions: dict[str, Session] = {}
        self._server: uvicorn.Server | None = None

    @contextmanager
    def session(self) -> Iterator[Session]:
        """Accept a new key within the block."""
        if self._server is None:
            self._start()
        session = Session()
        self._sessions[session.key] = session
        try:
            yield session
        finally:
            del self._sessions[session.key]
            session.close()

    def close(self) -> None:
        """Stop serving. A later session starts again."""
        if self._server:
            self._server.should_exit = True
        self._server = None

    def _start(self) -> None:
        routes = [
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/models", self._list_models),
        ]
        handlers: dict[Any, Any] = {ApiError: _refuse, 404: _refuse}
        application = Starlette(routes=routes, exception_handlers=handlers)
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        # An agent's idle connection has to outlast a slow tool, or its next request may be lost.
        settings = uvicorn.Config(
            application, log_config=None, access_log=False, lifespan="off", timeout_keep_alive=3600
        )
        self._server = uvicorn.Server(settings)
        threading.Thread(target=self._server.run, args=[[listener]], daemon=True).start()

    def _session_of(self, request: Request) -> Session:
        key = request.headers.get("authorization", "").removeprefix("Bearer ")
        if session := self._sessions.get(key):
            return session
        raise _ENDED.with_traceback(None)

    async def _list_models(self, request: Request) -> Response:
        self._session_of(request)
        return JSONResponse({"object": "list", "data": [{"id": MODEL, "object": "model"}]})

    async def _complete(self, request: Request) -> Response:
        session = self._session_of(request)
        body = await _json_of(request)
        chat = ChatRequest.parse(body)
        chat.reply.set_running_or_notify_cancel()  # so that a client that leaves can't cancel it
        if not session.put(chat):
            raise _ENDED.with_traceback(None)
        whole = completion(await asyncio.wrap_future(chat.reply))
        if not body.get("stream"):
            return JSONResponse(whole)
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        return StreamingResponse(events(whole, with_usage), media_type="text/event-stream")


async def _json_of(request: Request) -> Any:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise ApiError(f"The body is over {MAX_BODY_BYTES:,} bytes.", "request_too_large", 413)
    with suppress(ValueError, RecursionError):
        return json.loads(data)
    raise ApiError("The body is not JSON.")


def _refuse(_: Request, error: Exception) -> Response:
    if not isinstance(error, ApiError):
        error = ApiError("This server has only /v1/chat/completions and /v1/models.", status=404)
    return JSONResponse(error.body(), error.status)
