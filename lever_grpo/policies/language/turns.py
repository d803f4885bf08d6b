"""Tokenising one turn of a conversation at a time, as the chat template writes it.

A template may rewrite earlier turns, as Qwen3's drops their thoughts. So it is never given an
episode's past. It is given a made-up exchange followed by the new turn, which is then cut out.
"""

import re
from collections.abc import Sequence
from typing import Any

from lever_grpo.data.conversations import Message, text_of
from lever_grpo.data.media import Medium
from lever_grpo.data.tools import Tools
from lever_grpo.policies.language.chat_template import ANSWER, PROBE, QUESTION, THOUGHT
from lever_grpo.policies.language.context import Context
from lever_grpo.policies.language.renderer import Rendered, Renderer, Tokens

_CALL_ID = "call00000"  # Mistral's templates insist on nine letters and digits
_MARKERS = re.compile(f"[{ANSWER}{QUESTION}{THOUGHT}]")
_LONGEST_TOKEN = 32  # characters, about; it spares tokenising the whole of a vast text
_CUT_OFF = " [cut off]"


def calling(name: str, arguments: dict[str, Any], content: str = "") -> Message:
    """Return an assistant's message that calls one tool."""
    function = {"name": name, "arguments": arguments}
    call = {"type": "function", "id": _CALL_ID, "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


class TurnRenderer:
    """Tokenises an episode's turns. Methods raise ValueError if the template refuses one."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer, self.template = renderer, renderer.required_template()
        end_tokens = (re.escape(renderer.decode([token])) for token in renderer.end_ids)
        self._end = re.compile("|".join(end_tokens))

    def prompt(
        self, messages: Sequence[Message], media: tuple[Medium, ...], tools: Tools
    ) -> Context:
        """Tokenise and measure the messages that come before the policy's first turn."""
        return self._measured(self.renderer.render(messages, media, tools))

    def reply(self, message: Message) -> Tokens:
        """Tokenise an assistant's message as the policy should write it, up to its end token."""
        renderer, content = self.renderer, text_of(message)
        if message.keys() == {"role", "content"}:
            return renderer.encode_completion(PROBE[:1], content)
        opening = self.template.after_prompt(PROBE[:1])
        escaped = renderer.escape_nested({**message, "content": content})
        turn = self.template.after_prompt(PROBE[:1], escaped)
        names = (call["function"]["name"] for call in message.get("tool_calls") or ())
        if not all(name in turn for name in names):
            raise ValueError(
                "the chat template leaves out its tool calls. Set chat.template to one that has "
                "them, such as chatml_tools"
            )
        if not message.get("tool_calls") and (content not in turn or not turn.startswith(opening)):
            return renderer.encode_completion(PROBE[:1], content)
        if not turn.startswith(opening):
            raise ValueError("the chat template writes a tool call where no sampled one could be")
        text = turn.removeprefix(opening)
        if end := self._end.search(text):
            return renderer.encode_escaped(text[: end.end()])
        return (*renderer.encode_escaped(text), renderer.end_ids[0])

    def observation(
        self,
        messages: Sequence[Message],
        media: tuple[Medium, ...],
        tools: Tools,
        last_token: int,
    ) -> Context:
        """Tokenise all that stands between two turns of the policy's.

        `last_token` ended the first of them. If that was no end token, the observation adds one.
        """
        renderer = self.renderer
        reply: Message = PROBE[1]
        if results := [message for message in messages if message["role"] == "tool"]:
            # Some templates name the tool after the call, and some drop a call's content.
            reply = calling(results[0].get("name") or "tool", {"text": ANSWER}, ANSWER)
        linked = [
            x | {"tool_call_id": _CALL_ID} if x in results else x for x in map(dict, messages)
        ]
        escaped = renderer.escape_nested(linked, all_tags=True)
        whole = self.template.apply(
            [PROBE[0], reply, *escaped], True, renderer.escape_nested([*tools])
        )
        after_reply = whole.rpartition(ANSWER)[2]
        end = self._end.search(after_reply)
        start, stop = end.span() if end else (0, 0)
        has_ended = end is not None and last_token in renderer.end_ids
        if media:
            text = after_reply[stop if has_ended else start :]
            return self._measured(renderer.encode_with_media(text, media))
        # Some tokenizers put a space before a text, unless it follows a special token.
        tokens = renderer.encode_escaped(after_reply[start:])
        return Context.of(Rendered(tokens=tokens[has_ended:]))

    def shortened(self, text: str, max_tokens: int) -> tuple[str, int]:
        """Return a text within about this many tokens, and its length, which is more if cut."""
        kept = _MARKERS.sub("", text[: max_tokens * _LONGEST_TOKEN])
        kept = kept.encode(errors="replace").decode()  # no tokenizer takes a lone surrogate
        tokens = self.renderer.encode_escaped(self.renderer.escape_nested(kept, all_tags=True))
        if len(tokens) <= max_tokens and len(text) <= max_tokens * _LONGEST_TOKEN:
            return kept, len(tokens)
        return self.renderer.decode(tokens[:max_tokens]) + _CUT_OFF, max_tokens + 1

    def media_tokens(self, media: Sequence[Medium]) -> int:
        """Return the number of tokens that the model reads for these media."""
        processor = self.renderer.processor
        if processor is None and media:
            raise ValueError("it has an image, and the model was loaded to read text alone")
        return sum(processor.measure(medium).tokens for medium in media) if processor else 0

    def _measured(self, rendered: Rendered) -> Context:
        added = self.media_tokens(rendered.media) - len(rendered.media)
        return Context.of(rendered, len(rendered.tokens) + added)
