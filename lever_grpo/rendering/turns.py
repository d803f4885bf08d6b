"""Tokenising one turn of a conversation at a time, as the chat template writes it.

A template may rewrite earlier turns, as Qwen3's drops their thoughts. So it is never given an
episode's past. It is given a made-up exchange followed by the new turn, which is then cut out.
"""

import re
from collections.abc import Sequence

from lever_grpo.data.chat.conversations import Message, text_of, with_thought
from lever_grpo.data.chat.messages import thought_of
from lever_grpo.data.chat.tools import Tools
from lever_grpo.data.media import Medium
from lever_grpo.rendering.chat_template import (
    ANSWER,
    CALL_ID,
    PROBE,
    QUESTION,
    THOUGHT,
    calling,
)
from lever_grpo.rendering.context import Context
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.reply_format import THOUGHT_FIELDS, ReplyFormat
from lever_grpo.rendering.tokens import Rendered, Tokens

_MARKERS = re.compile(f"[{ANSWER}{QUESTION}{THOUGHT}]")
_LONGEST_TOKEN = 32  # characters, about; it spares tokenising the whole of a vast text
_CUT_OFF = " [cut off]"


class TurnRenderer:
    """Tokenises an episode's turns. Methods raise ValueError if the template refuses one."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer, self.template = renderer, renderer.required_template()
        end_tokens = (re.escape(renderer.decode([token])) for token in renderer.end_ids)
        self._end = re.compile("|".join(end_tokens))
        self._written_roles: set[tuple[str, ...]] = set()  # of observations that are seen whole

    def prompt(
        self, messages: Sequence[Message], media: tuple[Medium, ...], tools: Tools
    ) -> Context:
        """Tokenise and measure the messages that come before the policy's first turn."""
        return self._measured(self.renderer.render(messages, media, tools))

    def reply(self, message: Message) -> Tokens:
        """Tokenise an assistant's message as the policy should write it, up to its end token."""
        renderer, content, thought = self.renderer, text_of(message), thought_of(message)
        if not message.get("tool_calls"):
            return renderer.encode_completion(PROBE[:1], with_thought(message))
        opening = self.template.after_prompt(PROBE[:1])
        thoughts = dict.fromkeys(THOUGHT_FIELDS if thought else (), thought)
        escaped = renderer.escape_nested({**message, **thoughts, "content": content})
        turn = self.template.after_prompt(PROBE[:1], escaped)
        names = (call["function"]["name"] for call in message.get("tool_calls") or ())
        if not all(name in turn for name in names):
            raise ValueError(
                "the chat template leaves out its tool calls. Set chat.template to one that has "
                "them, such as chatml_tools"
            )
        text = turn.removeprefix(opening)
        if not turn.startswith(opening):  # which opens a thought that the turn lacks, say
            reply_format = ReplyFormat.of_template(self.template, PROBE[:1])
            before = reply_format.answered.rpartition(ANSWER)[0].rstrip()
            if not turn.startswith(before):
                raise ValueError(
                    "the chat template writes a tool call where no sampled one could be"
                )
            text = reply_format.header_without_thought() + turn.removeprefix(before).lstrip()
        if end := self._end.search(text):
            return renderer.encode_escaped(text[: end.end()], after=opening)
        return (*renderer.encode_escaped(text, after=opening), renderer.end_ids[0])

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
        roles = tuple(message["role"] for message in messages)
        if roles not in self._written_roles:
            marked = [{**message, "content": THOUGHT} for message in messages]
            text, end = self._after_reply(marked, tools)
            if text[end.end() if end else 0 :].count(THOUGHT) < len(messages):
                raise ValueError("the chat template leaves one out")
            self._written_roles.add(roles)
        after_reply, end = self._after_reply(renderer.escape_nested([*messages], True), tools)
        start, stop = end.span() if end else (0, 0)
        has_ended = end is not None and last_token in renderer.end_ids
        if media:
            text = after_reply[stop if has_ended else start :]
            return self._measured(renderer.encode_with_media(text, media))
        # Some tokenizers put a space before a text, unless it follows a special token.
        tokens = renderer.encode_escaped(after_reply[start:])
        return Context.of(Rendered(tokens=tokens[has_ended:]))

    def _after_reply(
        self, messages: Sequence[Message], tools: Tools
    ) -> tuple[str, re.Match[str] | None]:
        """Return what the template writes from a reply's text on, and where that reply ends."""
        reply: Message = PROBE[1]
        if results := [message for message in messages if message["role"] == "tool"]:
            # Some templates name the tool after the call. Some write no call, or its content last.
            content = "" if self.template.writes_calls else ANSWER
            reply = calling(results[0].get("name") or "tool", {"text": ANSWER}, content)
        linked = [{**x, "tool_call_id": CALL_ID} if x in results else x for x in messages]
        escaped_tools = self.renderer.escape_nested([*tools])
        text = self.template.apply([PROBE[0], reply, *linked], True, escaped_tools)
        after_reply = text.rpartition(ANSWER)[2]
        return after_reply, self._end.search(after_reply)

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
