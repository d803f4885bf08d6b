"""Rows for a language model, in TRL's formats: a prompt, perhaps a completion, and any columns."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lever_grpo.data.labelled import MAX_FIELD, Row

Message = Mapping[str, Any]
Conversation = str | Sequence[Message]
MEDIA = ("image", "images", "video", "videos")


@dataclass(frozen=True, kw_only=True)
class ChatRow(Row):
    """Its `input` is the prompt as text, which is what makes two rows the same."""

    prompt: Conversation
    completion: str | None = None  # the SFT target
    columns: Mapping[str, Any] = field(default_factory=dict)  # for the reward functions
    needs_judge: bool = False  # it has nothing that a rule could check

    @property
    def content(self) -> object:
        return [self.input, self.completion, self.task, json.dumps(self.columns, default=str)]


def chat_row(prompt: Any, completion: Any = None, **fields: Any) -> ChatRow:
    """Raises ValueError, with the cause, unless both are text or messages."""
    if media := [
        name for name in MEDIA if fields.get("columns", {}).get(name) not in (None, "", [])
    ]:
        raise ValueError(f"it has {media[0]}, and the model reads text alone")
    prompt = _conversation(prompt, "the prompt")
    if completion not in (None, "", []):
        reply = _conversation(completion, "the completion")
        if not isinstance(reply, str) and [turn["role"] for turn in reply] != ["assistant"]:
            raise ValueError("the completion must be text, or one message of the assistant's")
        fields["completion"] = reply if isinstance(reply, str) else reply[0]["content"]
    text = prompt if isinstance(prompt, str) else "\n".join(turn["content"] for turn in prompt)
    return ChatRow(input=text, prompt=prompt, **fields)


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
        if other := [part.get("type") for part in content if part.get("type") != "text"]:
            raise ValueError(
                f"{name} has a part of type {other[0]}, and the model reads text alone"
            )
        content = "".join(str(part.get("text", "")) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"a content in {name} must be text, and is {str(content)[:40]!r}")
    if len(content) > MAX_FIELD:
        raise ValueError(f"{name} has {len(content):,} characters, and the limit is {MAX_FIELD:,}")
    return content.encode(errors="replace").decode()
