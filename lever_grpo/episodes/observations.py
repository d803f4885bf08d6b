"""Cutting a tool's or an environment's messages to a bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from lever_grpo.data.chat.conversations import Message
from lever_grpo.data.pictures import Picture, PictureInMemory, picture_of
from lever_grpo.rendering.turns import TurnRenderer
from lever_grpo.runtime import secrets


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
