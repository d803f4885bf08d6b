"""Requests and replies in the form of OpenAI's chat completions."""

import json
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lever_grpo.data.chat.conversations import Message, chat_row
from lever_grpo.data.chat.tools import Tools, tools_in

MODEL = "policy"
Json = dict[str, Any]


class ApiError(Exception):
    """A request that is answered with an error, under the code that OpenAI would give it."""

    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def body(self) -> Json:
        """Return the error as the API writes it."""
        return {"error": {"message": str(self), "type": "invalid_request_error", "code": self.code}}


class ChatReply(NamedTuple):
    """The policy's answer to a request."""

    message: Message
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, eq=False)
class ChatRequest:
    """What counts of an agent's request. Its sampling settings don't, since the run's hold."""

    messages: list[Message]
    tools: Tools
    may_call: bool
    max_tokens: int | None
    stop: tuple[str, ...]
    reply: Future[ChatReply] = field(default_factory=Future)

    @classmethod
    def parse(cls, body: Any) -> "ChatRequest":
        """Read a request's JSON, or raise `ApiError`."""
        if not (isinstance(body, dict) and isinstance(body.get("messages"), list)):
            raise ApiError("The body has to be a JSON object with a list of `messages`.")
        limit = body.get("max_completion_tokens", body.get("max_tokens"))
        stop = body.get("stop") or []
        stop = stop if isinstance(stop, list) else [stop]
        tools = tools_in(body.get("tools") or [])
        problems = {
            "`n` has to be 1. Make a request for each reply": body.get("n") not in (None, 1),
            "`max_tokens` has to be a number from 1": limit is not None
            and not (type(limit) is int and limit > 0),
            "`stop` has to hold texts": not all(x and isinstance(x, str) for x in stop),
            "Each of `tools` has to be a function with a name": body.get("tools") and not tools,
        }
        for problem in filter(problems.get, problems):
            raise ApiError(f"{problem}.")
        try:
            messages = _for_template(chat_row(body["messages"]).messages)
        except (ValueError, TypeError, KeyError) as error:
            raise ApiError(f"Can't read the messages, which have to be text: {error}.") from None
        return cls(messages, tools, body.get("tool_choice") != "none", limit, tuple(stop))


def completion(reply: ChatReply) -> Json:
    """Return a reply as a chat completion."""
    message = {"role": "assistant", "content": reply.message["content"]}
    message |= {x: reply.message[x] for x in ("reasoning_content",) if reply.message.get(x)}
    functions = [call["function"] for call in reply.message.get("tool_calls", ())]
    if functions:
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": x["name"], "arguments": json.dumps(x["arguments"])},
            }
            for x in functions
        ]
    reason = "length" if reply.is_cut_off else "tool_calls" if functions else "stop"
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def events(whole: Json, with_usage: bool) -> Iterator[str]:
    """Yield a chat completion as a stream of server-sent events."""
    [choice] = whole["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": i} for i, call in enumerate(delta["tool_calls"])]
    parts: list[Json] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        *[{"choices": [], "usage": whole["usage"]}] * with_usage,
    ]
    header = whole | {"object": "chat.completion.chunk", "usage": None}
    yield from (f"data: {json.dumps(header | part)}\n\n" for part in parts)
    yield "data: [DONE]\n\n"


def _for_template(messages: Any) -> list[Message]:
    """Give messages the roles that chat templates know, and each tool's result its name."""
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    names = {call.get("id"): call["function"]["name"] for call in calls}
    changes = {
        "developer": lambda _: {"role": "system"},
        "tool": lambda x: {"name": x.get("name") or names.get(x.get("tool_call_id"), "tool")},
    }
    if any(not isinstance(message["content"], str) for message in messages):
        raise ValueError("one has an image")
    return [x | changes[x["role"]](x) if x["role"] in changes else x for x in messages]
