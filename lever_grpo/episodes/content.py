"""Turning whatever a tool or an environment returns into a message's content, or into messages."""

from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

Content = str | list[dict[str, Any]]  # text, or typed parts


def as_content(returned: Any) -> Content:
    """Return an image, or a list of typed parts, as parts. Anything else becomes its text."""
    if isinstance(returned, Image):
        return [{"type": "image", "image": returned}]
    is_parts = isinstance(returned, list) and returned and all(map(_is_part, returned))
    return returned if is_parts else str(returned)


def as_messages(returned: Any, is_prompt: bool = False) -> list[dict[str, Any]]:
    """Return what a hook gave as messages. A bare content is the user's, and None is none.

    Only a prompt may have earlier replies in it.
    """
    if returned is None or (isinstance(returned, list) and not returned):
        return []
    listed = returned if isinstance(returned, list) else [returned]
    if not all(isinstance(x, Mapping) and "role" in x for x in listed):
        return [{"role": "user", "content": as_content(returned)}]
    if any(message["role"] == "assistant" for message in listed[-1 if is_prompt else 0 :]):
        raise ValueError("only the policy writes the assistant's messages")
    return [{**message, "content": as_content(message.get("content", ""))} for message in listed]


def _is_part(value: Any) -> bool:
    """Return whether a value is a part of a message, and not a record that has a `type` field."""
    if not isinstance(value, dict) or (kind := value.get("type")) not in ("text", "image"):
        return False
    return value.keys() == {"type", kind}
