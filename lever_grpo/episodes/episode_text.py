"""An episode's messages as text or as plain JSON, for logs, reports, judges and `predict`."""

import json
from collections.abc import Sequence

from lever_grpo.data.chat.conversations import Message, text_of, with_thought
from lever_grpo.data.chat.messages import thought_of


def episode_text(messages: Sequence[Message]) -> str:
    """Write each message after its speaker's name. A lone reply without calls is just its text."""
    if len(messages) == 1 and not messages[0].get("tool_calls"):
        return with_thought(messages[0])
    return "\n".join(f"[{x.get('name') or x['role']}] {_with_calls(x)}" for x in messages)


def plain_messages(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with each content as text, in which `<image>` stands for an image."""
    return [{**message, "content": text_of(message)} for message in messages]


def _with_calls(message: Message) -> str:
    thought = thought_of(message)
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = (f"{x['name']}({json.dumps(x['arguments'], ensure_ascii=False)})" for x in functions)
    return " ".join(
        filter(None, [thought and f"<think>{thought}</think>", text_of(message), *calls])
    )
