"""A model's chat template: finding one, and applying it on a fixed date."""

import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from lever_grpo.config.language import Chat
from lever_grpo.data.conversations import Message
from lever_grpo.data.text_files import read_utf8
from lever_grpo.data.tools import Tools
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained

# These are Unicode noncharacters, which no real text holds. They stand for a message's text, to see
# what a template puts around it.
ANSWER, QUESTION, THOUGHT = "\ufdd1", "\ufdd2", "\ufdd3"
PROBE = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
HOW_TO_SUPPLY = "Set chat.template to a Jinja file, or to a model whose template to take."
_SHIPPED = {path.stem: path for path in Path(__file__).parent.glob("templates/*.jinja")}
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class ChatTemplate:
    """The chat template of a tokenizer or processor, with a run's arguments and date."""

    def __init__(
        self, processing_class: Any, settings: Chat, today: date | None, reads_media: bool
    ) -> None:
        """Raise `UserError` unless the template can write a question and its answer.

        `today` is the date that the template sees, and None leaves it the real one.
        """
        self._processing_class, self._arguments = processing_class, dict(settings.arguments)
        dated = _on_date(self.source, today) if today else self.source
        # SmolVLM's processor puts a template of its own in the place of one that is not passed.
        if settings.template or dated != self.source:
            self._arguments["chat_template"] = dated
        # A vision model's template takes a content as typed parts, and a text model's as a string.
        problems = []
        for self.takes_parts in (reads_media, not reads_media):
            try:
                if {QUESTION, ANSWER} <= set(self.apply(PROBE)):
                    return
                problems.append("it leaves out the messages' text")
            except ValueError as error:
                problems.append(str(error))
        which = f"chat.template={settings.template}" if settings.template else "the chat template"
        raise UserError(f"Can't write a conversation with {which}: {problems[0]}. {HOW_TO_SUPPLY}")

    @property
    def source(self) -> str:
        """The Jinja text that is applied."""
        own = template_of(self._processing_class, has_tools="tools" in self._arguments)
        return str(self._arguments.get("chat_template", own))

    def apply(self, messages: Sequence[Message], generate: bool = False, tools: Tools = ()) -> str:
        """Return the template's text for the messages, or raise ValueError if it refuses them.

        `generate` adds the generation prompt, or leaves a final assistant message open.
        """
        continues = generate and messages[-1]["role"] == "assistant"
        try:
            text: str = self._processing_class.apply_chat_template(
                list(map(_with_typed_parts, messages)) if self.takes_parts else messages,
                tokenize=False,
                add_generation_prompt=generate and not continues,
                continue_final_message=continues,
                **self._arguments | ({"tools": [*tools]} if tools else {}),
            )
        except (TemplateError, TypeError) as error:  # TypeError is for a field that is not text
            raise ValueError(f"the chat template refuses it: {error}") from None
        return text

    def after_prompt(self, prompt: Sequence[Message], *following: Message) -> str:
        """Return what the template writes after the text of a prompt's last message.

        That is the `following` messages, or without any, the generation prompt. What comes earlier
        is left out, since some templates write it differently in the two cases.
        """
        *history, last = prompt
        content = last["content"]
        marker: Any = QUESTION if isinstance(content, str) else [{"type": "text", "text": QUESTION}]
        messages = [*history, {**last, "content": content + marker}, *following]
        return self.apply(messages, generate=not following).rpartition(QUESTION)[2]


def template_of(processing_class: Any, has_tools: bool = False) -> str | None:
    """Return the template that a tokenizer or processor would choose, if it has any."""
    templates = processing_class.chat_template
    named = templates if isinstance(templates, dict) else {"default": templates}
    return (named.get("tool_use") if has_tools else None) or named.get("default")


def load_template(source: str, reads_media: bool, trust: bool) -> str | None:
    """Return one of our templates, that in a Jinja file, or that of a model's folder or name."""
    if (path := _SHIPPED.get(source, Path(source))).is_file():
        return read_utf8(path)
    if source.endswith((".jinja", ".jinja2", ".j2")):
        raise UserError(f"There is no file {source}.")
    auto_class = "AutoProcessor" if reads_media else "AutoTokenizer"
    return template_of(pretrained.load(auto_class, source, trust_remote_code=trust))


def _on_date(template: str, today: date) -> str:
    """Return the template with each reading of the clock replaced by its value on `today`.

    The source is rewritten, since `transformers` passes no function of ours to a template.
    """
    return _CLOCK_CALL.sub(lambda call: f"({call[1]}{today.strftime(call[2])}{call[1]})", template)


def _with_typed_parts(message: Message) -> Message:
    """Return the message with its content as a list of parts, as processors' templates expect."""
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**message, "content": parts}
