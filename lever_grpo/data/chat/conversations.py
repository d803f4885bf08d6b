"""Rows for a language model, in TRL's formats: a prompt, perhaps a completion, and any columns."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lever_grpo.data.chat.messages import is_learnt, standard_messages, thought_of
from lever_grpo.data.chat.tools import Tools
from lever_grpo.data.media import Medium
from lever_grpo.data.records import column_key, format_names
from lever_grpo.data.rows import Row, checked_text

Message = Mapping[str, Any]
Conversation = str | Sequence[Message]
MARKER = re.compile(r"<(image|video)>\n?")  # where a medium stands in a text
_as_json = json.JSONEncoder(default=str, check_circular=False).encode


@dataclass(frozen=True, slots=True)
class Dialogue:
    """A conversation that SFT learns several replies from, or one that calls tools."""

    messages: Sequence[Message]  # the last is the assistant's
    first_target: int  # the index of the first reply that is learnt
    media: tuple[Medium, ...] = ()


@dataclass(kw_only=True, slots=True)
class ChatRow(Row):
    """A row for a language model: a prompt, perhaps a completion, and columns for the rewards.

    Its `input` is the prompt as text. Two rows are the same if that and their media are.
    """

    prompt: Conversation  # with media, each content is a list of typed parts
    completion: str | None = None  # the last reply's text, which is the SFT target by default
    dialogue: Dialogue | None = None  # the SFT target, if it is more than that
    tools: Tools = ()  # for the chat template
    is_instruction: bool = False  # whether its plain text is a request, and no text to continue
    answer_is_reply: bool = False  # whether its `answer` is only a copy of its completion
    prompt_column: str = ""  # that its prompt came from, which `columns` lacks
    needs_judge: bool = False  # it has nothing that a rule could check
    seen_size: tuple[int, int] | None = None  # of its first medium, as the model gets it

    @property
    def content(self) -> object:
        values = [self.input, self.completion, self.task, _as_json(self.columns), *self.media_keys]
        values += [_as_json(self.dialogue.messages)] if self.dialogue else []
        return [*values, self.set_name] if self.set_name else values

    @property
    def text(self) -> str:
        replies = map(text_of, self.dialogue.messages) if self.dialogue else [self.completion or ""]
        return "\n".join([self.input, *replies])

    @property
    def truth(self) -> object:
        answers = [value for name, value in self.columns.items() if column_key(name) == "answer"]
        return _as_json(answers or self.columns)

    @property
    def messages(self) -> Sequence[Message]:
        """The prompt as messages. Plain text is the user's."""
        return user_turn(self.prompt) if isinstance(self.prompt, str) else self.prompt

    def up_to(self, count: int) -> "ChatRow":
        """Return the row with only the first messages of its prompt, and their media."""
        prompt = self.messages[:count]
        text, media = "\n".join(map(text_of, prompt)), self.media[: count_media(prompt)]
        return replace(self, prompt=prompt, input=text, media=media)


def chat_row(
    prompt: Any,
    completion: Any = None,
    learns_history: bool = False,
    **fields: Any,
) -> ChatRow:
    """Build a ChatRow, placing its media in the prompt. `fields` are the row's other attributes.

    Raises ValueError, with the cause, unless the prompt and the completion are text or messages.
    The messages get the usual keys and roles. With `learns_history`, the assistant's messages in
    the prompt are SFT targets too.
    """
    raw = standard_messages(prompt)
    prompt = _parse_conversation(raw, "the prompt")
    completion = standard_messages(completion)
    text = prompt if isinstance(prompt, str) else "\n".join([turn["content"] for turn in prompt])
    media = fields.get("media", ())
    if media or (prompt != raw and any(part["type"] != "text" for part in parts_of(raw))):
        prompt = _place_media(prompt, media)
    row = ChatRow(input=text, prompt=prompt, **fields)
    if completion not in (None, "", []):
        _add_target(row, _parse_conversation(completion, "the completion"), learns_history)
    return row


def text_of(message: Message) -> str:
    """Return a message's content as text, with a marker for each image or video."""
    content = message["content"]
    return content if isinstance(content, str) else _join_parts(content, "a message")


def with_thought(message: Message) -> str:
    """Return a reply's text, after any thought that it has in a field of its own."""
    thought = thought_of(message)
    return f"<think>{thought}</think>{text_of(message)}" if thought else text_of(message)


def count_media(messages: Sequence[Message]) -> int:
    """Return the number of images and videos that messages have a part for."""
    return sum(part["type"] != "text" for part in parts_of([*messages]))


def with_more_content(message: Message, more: str | list[Any]) -> Message:
    """Return a message with text or typed parts added to its content."""
    content = message["content"]
    if isinstance(content, str) and isinstance(more, str):
        return {**message, "content": content + more}
    as_parts = ([{"type": "text", "text": x}] if isinstance(x, str) else x for x in (content, more))
    return {**message, "content": [part for parts in as_parts for part in parts]}


def parts_of(prompt: Any) -> list[dict[str, Any]]:
    """Return the typed parts, such as {"type": "image"}, of all of a prompt's messages."""
    turns = prompt if isinstance(prompt, list) else []
    contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if isinstance(part, dict) and "type" in part]


def check_markers(text: str, media: Sequence[Medium]) -> None:
    """Raise ValueError unless the text has one <image> or <video> marker for each medium."""
    marked, present = MARKER.findall(text), [medium.kind for medium in media]
    for kind in ("video", "image"):
        if (markers := marked.count(kind)) != (files := present.count(kind)):
            raise ValueError(
                f"the prompt has {markers} <{kind}>, and the row has {files or 'no'} {kind}"
            )


def _place_media(prompt: Conversation, media: Sequence[Medium]) -> list[Message]:
    """Return the prompt as messages of typed parts, with a part for each medium.

    Media stand where the prompt marks them, or else open the user's first message.
    """
    turns: list[Any] = user_turn(prompt) if isinstance(prompt, str) else [*prompt]
    if not any(MARKER.search(turn["content"]) for turn in turns):
        first = next((i for i, turn in enumerate(turns) if turn["role"] == "user"), 0)
        markers = "".join(f"<{medium.kind}>" for medium in media)
        turns[first] = {**turns[first], "content": markers + turns[first]["content"]}
    check_markers("\n".join(turn["content"] for turn in turns), media)
    return [{**turn, "content": _split_at_markers(turn["content"])} for turn in turns]


def _split_at_markers(content: str) -> list[dict[str, str]]:
    """Split text at its <image> and <video> markers into typed parts."""
    pieces = enumerate(MARKER.split(content))  # text at even indices, kinds at odd ones
    parts = [{"type": bit} if i % 2 else {"type": "text", "text": bit} for i, bit in pieces if bit]
    return parts or [{"type": "text", "text": ""}]


def user_turn(content: str) -> list[dict[str, str]]:
    """Return a conversation that holds one message, from the user."""
    return [{"role": "user", "content": content}]


def _add_target(row: ChatRow, completion: Conversation, learns_history: bool) -> None:
    """Give a row its completion, and its dialogue if that is more than one reply of text."""
    replies = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else []
    following: Sequence[Any] = replies or completion
    if {following[0]["role"], following[-1]["role"]} != {"assistant"}:
        raise ValueError(
            "the completion must be text, or messages that begin and end with the assistant's"
        )
    first_target = len(row.messages)
    if learns_history:  # but not a greeting, which has no prompt
        roles = [message["role"] for message in row.messages]
        asked = roles.index("user") if "user" in roles else first_target
        first_target = [*roles, "assistant"].index("assistant", asked)
    messages = [*row.messages, *following]
    if not any(is_learnt(x) for x in messages[first_target:] if x["role"] == "assistant"):
        return
    if len(following) > 1 or following[0].get("tool_calls") or first_target < len(row.messages):
        row.completion = following[-1]["content"]
        row.dialogue = Dialogue(messages, first_target, row.media)
    else:
        row.completion = with_thought(following[0])


def _parse_conversation(value: Any, name: str) -> Conversation:
    """Validate a prompt or completion, and return it as text or as messages with text content."""
    if isinstance(value, str) and value.strip():
        return checked_text(value, name)
    if isinstance(value, list) and value:
        return [_parse_message(turn, name) for turn in value]
    if isinstance(value, int | float) and value == value:
        return str(value)
    raise ValueError(f"{name} must be text or a list of messages, and is {str(value)[:40]!r}")


def _parse_message(turn: Any, name: str) -> Message:
    """Validate a message, and return it with its content as one text."""
    if not (isinstance(turn, dict) and isinstance(turn.get("role"), str) and "content" in turn):
        raise ValueError(f"each message of {name} needs a role and a content")
    content = turn["content"]
    text = checked_text(content if isinstance(content, str) else _join_parts(content, name), name)
    return turn if text is content else turn | {"content": text}


def _join_parts(parts: Any, name: str) -> str:
    """Join a message's typed parts into text, with a marker for each image or video."""
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise ValueError(f"a content in {name} must be text, and is {str(parts)[:40]!r}")
    for kind in {str(part.get("type")) for part in parts} - {"text", "image", "video"}:
        raise ValueError(f"{name} has a part of type {kind[:40]}, not text, image or video")
    return "".join(_text_of_part(part, name) for part in parts)


def _text_of_part(part: dict[str, Any], name: str) -> str:
    if part["type"] != "text":
        return f"<{part['type']}>"
    for key in ("text", "value", "content"):
        if part.get(key) is not None:
            return str(part[key])
    raise ValueError(f"a text part of {name} has no text, but only {format_names(part)}")
