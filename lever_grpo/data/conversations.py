"""Rows for a language model, in TRL's formats: a prompt, perhaps a completion, and any columns."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lever_grpo.data.labelled import MAX_FIELD, Row
from lever_grpo.data.media import Medium

Message = Mapping[str, Any]
Conversation = str | Sequence[Message]
MARKER = re.compile(r"<(image|video)>\n?")  # where a medium stands in a text


@dataclass(frozen=True, kw_only=True)
class ChatRow(Row):
    """Its `input` is the prompt as text. That and its media are what make two rows the same."""

    prompt: Conversation  # with media, each content is a list of typed parts
    completion: str | None = None  # the SFT target
    columns: Mapping[str, Any] = field(default_factory=dict)  # for the reward functions
    needs_judge: bool = False  # it has nothing that a rule could check
    seen_size: tuple[int, int] | None = None  # of its first medium, as the model gets it

    @property
    def content(self) -> object:
        columns = json.dumps(self.columns, default=str)
        return [self.input, self.completion, self.task, columns, *self.media_keys]


def chat_row(prompt: Any, completion: Any = None, **fields: Any) -> ChatRow:
    """Raises ValueError, with the cause, unless both are text or messages."""
    has_media = fields.get("media") or any(one["type"] != "text" for one in parts_of(prompt))
    prompt = _conversation(prompt, "the prompt")
    if completion not in (None, "", []):
        reply = _conversation(completion, "the completion")
        if not isinstance(reply, str) and [turn["role"] for turn in reply] != ["assistant"]:
            raise ValueError("the completion must be text, or one message of the assistant's")
        fields["completion"] = reply if isinstance(reply, str) else reply[0]["content"]
    text = prompt if isinstance(prompt, str) else "\n".join(turn["content"] for turn in prompt)
    if has_media:
        prompt = _with_media(prompt, fields.get("media", ()))
    return ChatRow(input=text, prompt=prompt, **fields)


def parts_of(prompt: Any) -> list[dict[str, Any]]:
    """The typed parts of all its messages."""
    turns = [turn for turn in prompt if isinstance(turn, dict)] if isinstance(prompt, list) else []
    lists = [turn["content"] for turn in turns if isinstance(turn.get("content"), list)]
    return [part for own in lists for part in own if isinstance(part, dict) and "type" in part]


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


def _conversation(value: Any, name: str) -> Conversation:
    if isinstance(value, int | float) and value == value:
        value = str(value)
    if isinstance(value, str) and value.strip():
        return _text(value, name)
    if not isinstance(value, list) or not value:
        raise ValueError(f"{name} must be text or a list of messages, and is {str(value)[:40]!r}")
    for turn in value:
        if (
            not isinstance(turn, dict)
            or not isinstance(turn.get("role"), str)
            or "content" not in turn
        ):
            raise ValueError(f"each message of {name} needs a role and a content")
    return [turn | {"content": _text(turn["content"], name)} for turn in value]


def _text(content: Any, name: str) -> str:
    """A message's content may be a list of typed parts."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        for kind in {str(part.get("type")) for part in content} - {"text", "image", "video"}:
            raise ValueError(f"{name} has a part of type {kind}, not text, image or video")
        content = "".join(
            str(part.get("text", "")) if part["type"] == "text" else f"<{part['type']}>"
            for part in content
        )
    if not isinstance(content, str):
        raise ValueError(f"a content in {name} must be text, and is {str(content)[:40]!r}")
    if len(content) > MAX_FIELD:
        raise ValueError(f"{name} has {len(content):,} characters, and the limit is {MAX_FIELD:,}")
    return content.encode(errors="replace").decode()
