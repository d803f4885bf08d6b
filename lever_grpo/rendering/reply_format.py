"""The markup that a chat template puts around a reply, and conversion to and from it.

Rows and reward functions have a reply as `answer` or `<think>thought</think>answer`. A model has it
as its template writes an answered turn: perhaps after a header, or with the thought in a channel.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from lever_grpo.data.chat.conversations import Message
from lever_grpo.rendering.chat_template import ANSWER, THOUGHT, ChatTemplate

OPEN_THOUGHT = re.compile(r"<think>(\s*)$")  # at the end of a prompt
_THOUGHT_AND_ANSWER = re.compile(r"(?:<think>|(?!.*<think>))(.*?)</think>(.*)", re.S)
THOUGHT_FIELDS = ("reasoning_content", "thinking")  # the names that templates read it by
# gpt-oss may name the answer's type in its header, which its template never does.
_CONTENT_TYPE = re.compile(r" ?<\|constrain\|>[^<]*(?=<\|message\|>)")


@dataclass(frozen=True)
class ReplyFormat:
    """What a template writes after a prompt, with `THOUGHT` and `ANSWER` for the reply's text."""

    opening: str = ""  # the generation prompt, from the end of the last message's text
    answered: str = ANSWER  # a turn with no thought, from the same place
    with_thought: str = ""  # a turn with one, from the end of `opening`; "" if there is no such

    @classmethod
    def of_template(
        cls, template: ChatTemplate, prompt: Sequence[Message], completion: str = ""
    ) -> Self:
        """Ask the template how it answers a prompt. Raises ValueError if it refuses to.

        Of `completion` it sees the outer whitespace, which some templates trim.
        """
        reply = {"role": "assistant", "content": ANSWER}
        opening, with_thought = template.after_prompt(prompt), ""
        answered = template.after_prompt(prompt, reply | {"content": _outline(completion)})
        with suppress(ValueError):
            turn = template.after_prompt(prompt, reply | dict.fromkeys(THOUGHT_FIELDS, THOUGHT))
            if THOUGHT in turn and turn.startswith(opening):
                with_thought = turn.removeprefix(opening)
        return cls(opening, answered, with_thought)

    @classmethod
    def of_text(cls, prompt: str, completion: str) -> Self:
        """Return the format of a completion that just continues a text."""
        return cls(prompt, prompt + _outline(completion))

    def write(self, completion: str, end_of_turn: str | None) -> str:
        """Return a completion as the model should write it, up to the token `end_of_turn`."""
        text = completion.strip()
        parts = _THOUGHT_AND_ANSWER.fullmatch(text)
        if parts and self.with_thought:
            header = self.with_thought.partition(ANSWER)[0].replace(THOUGHT, parts[1].strip())
            text = header + parts[2].strip()
        elif not (parts or text.startswith("<think>")):
            text = self.header_without_thought() + text
        elif OPEN_THOUGHT.search(self.opening):
            text = text.removeprefix("<think>").lstrip()
        else:  # the template has no form for the thought, and would perhaps drop it
            text = self._header.rpartition("</think>")[2] + text
        trailing_space = completion[len(completion.rstrip()) :]
        return text + self._footer(end_of_turn, trailing_space)

    def read(self, text: str, end_of_turn: str | None) -> str:
        """Return what a model wrote without header or footer, and with its thought in `<think>`."""
        text = _CONTENT_TYPE.sub("", text)
        for pattern, replacement in self._rewrites:
            text = pattern.sub(replacement, text, count=1)
        return text.removesuffix(self._footer(end_of_turn).rstrip())

    @property
    def markup(self) -> str:
        """All the text that may stand before the answer."""
        return self._header + self.with_thought.partition(ANSWER)[0]

    @property
    def _header(self) -> str:
        """What stands between the generation prompt and an answer that has no thought."""
        before = self.answered.rpartition(ANSWER)[0]
        return before.removeprefix(self.opening) if before.startswith(self.opening) else ""

    def header_without_thought(self) -> str:
        """Return the header, made to close any thought that the generation prompt has opened.

        Some templates open one, as DeepSeek-R1's does, and leave it out of an answered turn.
        """
        opened = OPEN_THOUGHT.search(self.opening)
        if not opened or "</think>" in self._header:
            return self._header
        before = self.answered.rpartition(ANSWER)[0].removeprefix(self.opening)
        _, closing, gap = before.rpartition("</think>")
        return closing + gap if closing else f"{opened[1]}</think>{opened[1] * 2}"

    def _footer(self, end_of_turn: str | None, trailing_space: str = "") -> str:
        """Return what stands between the answer and the token that ends the turn."""
        after = self.answered.rpartition(ANSWER)[2]
        if end_of_turn and end_of_turn in after:
            return after.partition(end_of_turn)[0]
        return trailing_space if after.startswith(trailing_space) else ""

    @cached_property
    def _rewrites(self) -> list[tuple[re.Pattern[str], str]]:
        """The patterns of the markup, each with its replacement. Think tags stay as they are."""
        start, _, end = self.with_thought.partition(ANSWER)[0].partition(THOUGHT)
        header = "" if "</think>" in self._header else self._header
        rewrites = [(r"\A\s*", header, ""), (r"\A\s*", start, "<think>"), ("", end, "</think>")]
        return [
            (re.compile(anchor + re.escape(markup.strip())), tag)
            for anchor, markup, tag in rewrites
            if markup.strip() not in ("", tag)
        ]


def _outline(completion: str) -> str:
    """Return a completion's outer whitespace, around `ANSWER`."""
    return completion.replace(completion.strip(), ANSWER, 1)
