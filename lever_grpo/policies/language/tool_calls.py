"""Finding the tool calls in a sampled reply, with the response parser of `transformers`.

That parser follows a response template, which few tokenizers have yet. For the others, we take the
first of the usual formats that reads a call as their chat template writes it.
"""

from typing import Any

from lever_grpo.data.conversations import Message
from lever_grpo.data.tools import Tools
from lever_grpo.policies.language.chat_template import ANSWER, PROBE
from lever_grpo.policies.language.renderer import Tokens
from lever_grpo.policies.language.turns import TurnRenderer, calling

_NAME_AND_ARGUMENTS = {"name": "{name}", "arguments": "{content}"}
_CALL_FORMATS: list[dict[str, Any]] = [
    {  # JSON in tags: Hermes, Qwen2.5, Qwen3 and our chatml_tools
        "open_pattern": r"\s*<tool_call>",
        "close_pattern": r"</tool_call>\s*",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    {  # a tag for each argument: Qwen3.5 and Qwen3-Coder
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^<>\s]*)>",
        "close_pattern": r"</tool_call>\s*",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^<>\s]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
        "transform": {"type": "function", "function": _NAME_AND_ARGUMENTS},
    },
    {  # bare JSON that ends the reply: Llama 3.1 and later
        "open_pattern": r'(?:<\|python_tag\|>)?\{(?:"type": ?"function", ?)?'
        r'"name": ?"(?P<name>[^"]*)", ?"parameters":',
        "close_pattern": r"\}\s*" + ANSWER,
        "content": "json",
        "transform": {"type": "function", "function": _NAME_AND_ARGUMENTS},
    },
    {  # a message to the function: gpt-oss
        "open_pattern": r"to=functions\.(?P<name>[\w-]+)[^{]{0,80}<\|message\|>",
        "close": ANSWER,
        "content": "json",
        "transform": {"type": "function", "function": _NAME_AND_ARGUMENTS},
    },
]
_HEADER_TOKENS = 32  # enough to hold a generation prompt


class ToolCallParser:
    """Turns a reply's tokens into a message with `tool_calls`, if it has any."""

    def __init__(self, turns: TurnRenderer) -> None:
        self.renderer = turns.renderer
        self._has_own_template = bool(getattr(self.renderer.tokenizer, "response_template", None))
        candidates = [None] if self._has_own_template else [*map(_response_template, _CALL_FORMATS)]
        for self._template in candidates:
            self.reads_template_calls = self._reads_probe(turns)
            if self.reads_template_calls:
                return
        self._template = candidates[0]

    def parse(self, prompt: Tokens, reply: Tokens, tools: Tools) -> Message | None:
        """Return the reply as a message if it calls tools. Raise ValueError for a malformed call.

        The `tools` give the arguments their types, in a format that writes them all as text.
        """
        renderer = self.renderer
        if self._has_own_template:
            text, prefix = renderer.decode(reply), renderer.decode(prompt[-_HEADER_TOKENS:])
        else:  # `ANSWER` stands for whichever token ended the reply
            text = renderer.decode([x for x in reply if x not in renderer.end_ids]) + ANSWER
            prefix = "<think>" * renderer.ends_in_think_tag(prompt)
        parse_response = renderer.tokenizer.parse_response
        try:
            message = parse_response(text, self._template, prefix=prefix, tools=[*tools])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ValueError("the call could not be parsed") from None
        for call in message.get("tool_calls", ()):
            function = call.get("function")
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ValueError("the call names no tool")
            if not isinstance(function.setdefault("arguments", {}), dict):
                raise ValueError("the call's arguments are not an object")
        return {"role": "assistant", "content": ""} | message if message.get("tool_calls") else None

    def _reads_probe(self, turns: TurnRenderer) -> bool:
        """Say whether a call that the chat template has written is parsed back into itself."""
        function: dict[str, Any] = {"name": "look_up", "arguments": {"word": "two words"}}
        try:
            prompt = self.renderer.encode_prompt(PROBE[:1])
            message = self.parse(prompt, turns.reply(calling(**function)), ())
        except ValueError:
            return False
        return bool(message and [call["function"] for call in message["tool_calls"]] == [function])


def _response_template(call_format: dict[str, Any]) -> dict[str, Any]:
    """Return a response template for calls of one format. A call within a thought is not one."""
    fields = {
        "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*"},
        "tool_calls": call_format | {"repeats": True},
        "content": {"close": ANSWER},
    }
    return {"start_anchor": ANSWER, "fields": fields}
