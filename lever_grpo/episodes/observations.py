"""Turning whatever a tool or an environment returns into messages of bounded size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from lever_grpo.data.chat.conversations import Message
from lever_grpo.data.pictures import Picture, PictureInMemory, picture_of
from lever_grpo.rendering.turns import TurnRenderer
from lever_grpo.runtime import secrets

Content = str | list[dict[str, Any]]  # text, or typed parts


@dataclass(frozen=True)
class Observation:
    """A message for the policy to read, with its images."""

    message: Message  # each image is a bare {"type": "image"}
    media: tuple[Picture, ...] = ()
    is_cut: bool = False

    def with_pixels(self) -> Message:
        """Return the message as reward functions get it, with a Pillow image in each image part."""
        if not self.media:
            return self.message
        images = (picture.load() for picture in self.media)
        parts = self.message["content"]
        content = [x | {"image": next(images)} if x["type"] == "image" else x for x in parts]
        return {**self.message, "content": content}


def as_content(returned: Any) -> Content:
    """Return an image, or a list of typed parts, as parts. Anything else becomes its text."""
    if isinstance(returned, Image):
        return [{"type": "image", "image": returned}]
    is_parts = isinstance(returned, list) and returned and all(map(_is_part, returned))
    return returned if is_parts else str(returned)


def as_messages(returned: Any, is_prompt: bool = False) -> list[Message]:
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


def bounded(message: Message, turns: TurnRenderer, max_tokens: int) -> Observation:
    """Cut a message's text to fit the limit. Raise ValueError if its images can't be shown."""
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    media = _pictures([part.get("image") for part in parts if part["type"] == "image"], turns)
    if (room := max_tokens - turns.media_tokens(media)) < 0:
        raise ValueError(
            f"its images take {max_tokens - room} tokens, and "
            f"environment.max_observation_tokens is {max_tokens}. A lower media.size takes fewer"
        )
    kept, is_cut = list[dict[str, str]](), False
    for part in parts:
        if part["type"] == "image":
            kept.append({"type": "image"})
        elif not is_cut:
            text = secrets.hidden(str(part.get("text", "")), is_error=False)
            text, length = turns.shortened(text, room)
            kept.append({"type": "text", "text": text})
            room, is_cut = room - length, length > room
    shown = kept if media else "".join(part["text"] for part in kept)
    return Observation({**message, "content": shown}, media, is_cut)


def _pictures(images: Sequence[Any], turns: TurnRenderer) -> tuple[Picture, ...]:
    """Keep Pillow images or image files in memory, since a file may be written over next turn."""
    if images and turns.renderer.processor is None:
        raise ValueError("an image needs a vision-language model, and environment.images=true")
    loaded = (image if isinstance(image, Image) else picture_of(image).load() for image in images)
    return tuple(map(PictureInMemory.of, loaded))


def _is_part(value: Any) -> bool:
    """Return whether a value is a part of a message, and not a record that has a `type` field."""
    if not isinstance(value, dict) or (kind := value.get("type")) not in ("text", "image"):
        return False
    return value.keys() == {"type", kind}
