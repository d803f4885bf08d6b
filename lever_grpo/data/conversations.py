"""Rows for a language model, in TRL's formats: a prompt, perhaps a completion, and any columns."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lever_grpo.data.media import Medium
from lever_grpo.data.rows import Row, checked_text

Message = Mapping[str, Any]
Conversation = str | Sequence[Message]
MARKER = re.compile(r"<(image|video)>\n?")  # where a medium stands in a text
_as_json = json.JSONEncoder(default=str, check_circular=False).encode


@dataclass(kw_only=True, slots=True)
class ChatRow(Row):
    """Its `input` is the prompt as text. That and its media are what make two rows the same."""

    prompt: Conversation  # with media, each content is a list of typed parts
    completion: str | None = None  # the SFT target
    columns: Mapping[str, Any] = field(default_factory=dict)  # for the reward functions
    needs_judge: bool = False  # it has nothing that a rule could check
    seen_size: tuple[int, int] | None = None  # of its first medium, as the model gets it

    @property
    def content(self) -> object:
        return [self.input, self.completion, self.task, _as_json(self.columns), *self.media_keys]


def chat_row(prompt: Any, completion: Any = None, **fields: Any) -> ChatRow:
    """Raises ValueError, with the cause, unless both are text or messages."""
    given, prompt = prompt, _conversation(prompt, "the prompt")
    text = prompt if isinstance(prompt, str) else "\n".join([turn["content"] for turn in prompt])
    media = fields.get("media", ())
    if media or (prompt != given and any(one["type"] != "text" for one in parts_of(given))):
        prompt = _with_media(prompt, media)
    return ChatRow(input=text, prompt=prompt, completion=_reply(completion), **fields)


def parts_of(prompt: Any) -> list[dict[str, Any]]:
    """The typed parts of all its messages."""
    parts = []
    for turn in prompt if isinstance(prompt, list) else ():
        if isinstance(turn, dict) and isinstance(content := turn.get("content"), list):
            parts += [part for part in content if isinstance(part, dict) and "type" in part]
    return parts


def check_markers(text: str, media: Sequence[Medium]) -> None:
    marked, given = MARKER.findall(text), [one.kind for one in media]
    for kind in ("video", "image"):
        if marked.count(kind) != given.count(kind):
            raise ValueError(
                f"the prompt has {marked.count(kind)} <{kind}>, "
                f"and the row has {given.count(kind) or 'no'} {kind}"
            )


def _with_media(prompt: Conversation, media: Sequence[Medium]) -> list[Message]:
    """Media stand where the prompt marks them, or else open the user's first message."""
    turns: list[Any] = user_turn(prompt) if isinstance(prompt, str) else [*prompt]
    if not any(MARKER.search(turn["content"]) for turn in turns):
        first = next((i for i, turn in enumerate(turns) if turn["role"] == "user"), 0)
        markers = "".join(f"<{one.kind}>" for one in media)
        turns[first] = {**turns[first], "content": markers + turns[first]["content"]}
    check_markers("\n".join(turn["content"] for turn in turns), media)
    return [{**turn, "content": _as_parts(turn["content"])} for turn in turns]


def _as_parts(content: str) -> list[dict[str, str]]:
    pieces = enumerate(MARKER.split(content))  # text and kinds, by turns
    parts = [{"type": x} if i % 2 else {"type": "text", "text": x} for i, x in pieces if x]
    return parts or [{"type": "text", "text": ""}]


def user_turn(content: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": content}]


def _reply(completion: Any) -> str | None:
    if completion in (None, "", []):
        return None
    if isinstance(reply := _conversation(completion, "the completion"), str):
        return reply
    if [turn["role"] for turn in reply] != ["assistant"]:
        raise ValueError("the completion must be text, or one message of the assistant's")
    return str(reply[0]["content"])


def _conversation(value: Any, name: str) -> Conversation:
    if isinstance(value, str) and value.strip():
        return checked_text(value, name)
    if isinstance(value, list) and value:
        return [_message(turn, name) for turn in value]
    if isinstance(value, int | float) and value == value:
        return str(value)
    raise ValueError(f"{name} must be text or a list of messages, and is {str(value)[:40]!r}")


def _message(turn: Any, name: str) -> Message:
    if not (isinstance(turn, dict) and isinstance(turn.get("role"), str) and "content" in turn):
        raise ValueError(f"each message of {name} needs a role and a content")
    content = turn["content"]
    text = checked_text(content if isinstance(content, str) else _joined(content, name), name)
    return turn if text is content else turn | {"content": text}


def _joined(parts: Any, name: str) -> str:
    """A message's content may be a list of typed parts."""
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise ValueError(f"a content in {name} must be text, and is {str(parts)[:40]!r}")
    for kind in {str(part.get("type")) for part in parts} - {"text", "image", "video"}:
        raise ValueError(f"{name} has a part of type {kind[:40]}, not text, image or video")
    return "".join(
        str(part.get("text", "")) if part["type"] == "text" else f"<{part['type']}>"
        for part in parts
    )
