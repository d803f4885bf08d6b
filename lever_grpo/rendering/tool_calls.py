"""Finding the tool calls in a sampled reply, with the response parser of `transformers`.

That parser follows a response template, which few tokenizers have yet. For the others, we take the
first of the usual formats that reads a call as their chat template writes it.
"""

import ast
import re
from contextlib import suppress
from typing import Any

import yaml

from lever_grpo.data.chat.conversations import Message
from lever_grpo.data.chat.tools import Tools
from lever_grpo.rendering.chat_template import ANSWER, PROBE, calling
from lever_grpo.rendering.tokens import Tokens
from lever_grpo.rendering.turns import TurnRenderer

_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_LAST_TAG = rf"</tool_call>\s*(?=<tool_call>|{ANSWER})"  # an argument may hold the tag too
_CALL_FORMATS: list[dict[str, Any]] = [
    {  # JSON in tags: Hermes, Qwen2.5, Qwen3, SmolLM3 and our chatml_tools
        "open_pattern": r"\s*<tool_call>",
        "close_pattern": r"</tool_call>\s*",
        "transform": {"type": "function", "function": "{content}"},
    },
    {  # a tag for each argument: Qwen3.5, Qwen3-Coder and Nemotron 3
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^<>\s]*)>",
        "close_pattern": r"</function>\s*</tool_call>\s*",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^<>\s]+)>\n?(?P<value>.*?)\n?"
            r"(?:</parameter>\s*(?=<parameter=|$)|$)"
        },
    },
    {  # a tag for each key and each value: GLM
        "open_pattern": r"\s*<tool_call>(?P<name>[\w.-]+)",
        "close_pattern": _LAST_TAG,
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>.*?)"
            r"(?:</arg_value>\s*(?=<arg_key>|$)|$)"
        },
    },
    {  # bare JSON that ends the reply: Llama 3.1 and later
        "open_pattern": r'(?:<\|python_tag\|>)?\{(?:"type": ?"function", ?)?'
        r'"name": ?"(?P<name>[^"]*)", ?"parameters":',
        "close_pattern": r"\}\s*" + ANSWER,
    },
    {  # a message to the function: gpt-oss
        "open_pattern": r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?"
        r"to=functions\.(?P<name>[\w-]+)[^{]{0,80}<\|message\|>",
        "close": ANSWER,
        "thought": ("<|channel|>analysis<|message|>", "<|end|>"),
    },
    {  # a list in JSON: Mistral Nemo
        "open": "[TOOL_CALLS]",
        "close": ANSWER,
        "transform": "{content}",
    },
    {  # a name and its arguments: later Mistral models
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]",
        "close_pattern": rf"(?=\[TOOL_CALLS\])|{ANSWER}",
    },
    {  # calls in Python's syntax: LFM2.5 and OLMo 3
        "open_pattern": r"\s*(?:<\|tool_call_start\|>|<function_calls>)",
        "close_pattern": r"(?:<\|tool_call_end\|>|</function_calls>)\s*",
        "content": "text",
        "transform": {"python": "{content}"},
    },
    {  # JSON after the name: DeepSeek-V3
        "open_pattern": r"(?:<.tool.calls.begin.>)?\s*<.tool.call.begin.>(?:function<.tool.sep.>)?"
        r"(?P<name>[\w.-]+)(?:\s*```json|<.tool.sep.>)",
        "close_pattern": r"(?:```)?\s*<.tool.call.end.>(?:<.tool.calls.end.>)?",
    },
    {  # JSON with bare keys and a token for quotes: Gemma 4
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
        "close": "<tool_call|>",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "thought": ("<|channel>thought", "<channel|>"),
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
        # SmolLM3's template writes no call itself, and asks for them in the first format.
        self.reads_template_calls = not turns.template.writes_calls and (
            "<tool_call>" in turns.template.source
        )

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
            functions = [x for call in message.get("tool_calls", ()) for x in _functions(call)]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, SyntaxError):
            raise ValueError("the call could not be parsed") from None
        for function in functions:
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ValueError("the call names no tool")
            if not isinstance(function.setdefault("arguments", {}), dict):
                raise ValueError("the call's arguments are not an object")
        calls = [
            {"type": "function", "function": {x: each[x] for x in ("name", "arguments")}}
            for each in functions
        ]
        content = renderer.without_control_tokens(message.get("content", ""))
        reply_message = message | {"role": "assistant", "content": content, "tool_calls": calls}
        return reply_message if calls else None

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
    calls: dict[str, Any] = {"content": "json", "transform": _NAMED_CALL, "repeats": True}
    calls |= call_format
    opening, closing = calls.pop("thought", ("<think>", "</think>"))
    fields = {
        "reasoning_content": {"open": opening, "close_pattern": re.escape(closing) + r"\s*"},
        "tool_calls": calls,
        "content": {"close": ANSWER},
    }
    return {"start_anchor": ANSWER, "fields": fields}


def _functions(call: Any) -> list[Any]:
    """Return the name and the arguments of each call in what the parser has found."""
    if isinstance(call, list):
        return [function for each in call for function in _functions(each)]
    if not isinstance(call, dict) or "python" not in call:
        return [call.get("function", call) if isinstance(call, dict) else call]
    statements: Any = ast.parse(call["python"].strip()).body  # which is never run
    nodes = [x for each in statements for x in getattr(each.value, "elts", [each.value])]
    if any(node.args for node in nodes):
        raise ValueError("an argument has no name")
    return [
        {"name": node.func.id, "arguments": {x.arg: _literal(x.value) for x in node.keywords}}
        for node in nodes
    ]


def _literal(node: ast.expr) -> Any:
    """Return the value of an argument that is written in Python, or in JSON."""
    with suppress(ValueError):
        return ast.literal_eval(node)
    return yaml.safe_load(ast.unparse(node))
