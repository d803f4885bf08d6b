"""Middleware for `vllm serve`, with which every route but /health asks for $VLLM_API_KEY.

vLLM itself guards only the routes that generate, and not those that replace its weights. This file
runs in vLLM's environment, so it imports nothing of ours.
"""

import os
import secrets
from typing import Any


class RequireKey:
    """An ASGI application that passes on only the requests which carry the key."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        is_open = scope["type"] == "lifespan" or scope["path"] == "/health"
        if is_open or secrets.compare_digest(given, self.expected):
            await self.app(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 401, "headers": []})
        await send(
            {"type": "http.response.body", "body": b"Set $VLLM_API_KEY to the server's key."}
        )
