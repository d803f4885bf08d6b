"""Turning the chat messages of other trainers' files into those that chat templates expect."""

from collections.abc import Mapping
from typing import Any

from lever_grpo.data.chat.tools import tool_calls_in
from lever_grpo.data.records import column_key

_SPELLINGS = {
    "system": (),
    "developer": (),
    "function": (),
    "ipython": (),
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "bot", "model"),
    "tool": ("observation", "tool_response", "function_response"),
}
_ROLES = {name: role for role, others in _SPELLINGS.items() for name in (role, *others)}
_CALLING_ROLES = ("function_call", "tool_call")  # their content is a call, in JSON
_LEARNING_MARKS = ("weight", "loss", "loss_scale", "train", "training")
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}


def standard_messages(conversation: Any) -> Any:
    """Return a conversation with `role` and `content` in each message, and the usual roles.

    It may hold ShareGPT's turns, or ms-swift's pairs of `human` and `assistant`. Whatever is no
    conversation or no message is returned as it is, for `chat_row` to refuse.
    """
    if not isinstance(conversation, list) or all(map(_is_standard, conversation)):
        return conversation
    return [message for turn in conversation for message in _messages_of(turn)]


def is_learnt(message: Mapping[str, Any]) -> bool:
    """Return whether a reply is to be learnt, by OpenAI's, ms-swift's or Axolotl's mark.

    Raises ValueError for a mark that is neither on nor off.
    """
    marks = {key: str(message[key]).lower() for key in _LEARNING_MARKS if key in message}
    for key, mark in marks.items():
        if mark not in ("0", "0.0", "false", "1", "1.0", "true"):
            raise ValueError(f"a message has {key} {mark[:40]}, and only 0 and 1 are applied")
    return not {"0", "0.0", "false"} & set(marks.values())


def thought_of(message: Mapping[str, Any]) -> str:
    """Return the thought that a reply has in a field of its own, or else nothing."""
    return str(next(filter(None, map(message.get, _THOUGHT_FIELDS)), ""))


def _is_standard(turn: Any) -> bool:
    """Return whether a turn is sure to need no change. Most are, and this is quick."""
    is_pair = isinstance(turn, dict) and len(turn) == 2 and turn.get("content") is not None
    return is_pair and turn.get("role") in ("user", "assistant", "system")


def _messages_of(turn: Any) -> list[Any]:
    """Return the standard messages for one turn."""
    if not isinstance(turn, dict):
        return [turn]
    # Parquet gives each message all the others' keys, and templates test whether a key is present.
    message = {key: value for key, value in turn.items() if value is not None}
    for key in list(message):
        if (standard := _KEYS.get(column_key(key))) and standard not in message:
            message[standard] = message.pop(key)
    if "role" not in message and "human" in message:
        speakers = [speaker for speaker in ("human", "assistant") if speaker in message]
        return [{"role": _ROLES[speaker], "content": message[speaker]} for speaker in speakers]
    role = column_key(message.get("role"))
    if role in _CALLING_ROLES:
        calls = tool_calls_in(message.get("content"))
        return [message | {"role": "assistant", "content": "", "tool_calls": calls}]
    if role in _ROLES:
        message["role"] = _ROLES[role]
    if calls := message.get("tool_calls") or message.pop("function_call", None):
        return [{"content": ""} | message | {"tool_calls": tool_calls_in(calls)}]
    return [message]
