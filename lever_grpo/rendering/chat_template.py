"""A model's chat template: finding one, and applying it on a fixed date."""

import copy
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from lever_grpo.config.language import Chat
from lever_grpo.data.chat.conversations import Message, with_more_content
from lever_grpo.data.chat.tools import Tools
from lever_grpo.data.tables.text_files import read_utf8
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained

# These are Unicode noncharacters, which no real text holds. They stand for a message's text, to see
# what a template puts around it.
ANSWER, QUESTION, THOUGHT = "\ufdd1", "\ufdd2", "\ufdd3"
PROBE = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
CALL_ID = "call00000"  # Mistral's templates insist on nine letters and digits
HOW_TO_SUPPLY = "Set chat.template to a Jinja file, or to a model whose template to take."
_END_OF_DEFAULTS = "{# What comes before is how lever-grpo trained this model. #}"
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
        if any(message.get("tool_calls") for message in messages):
            messages = list(map(self._call_form or _as_given, messages))
        return self._apply(messages, generate, tools)

    @property
    def writes_calls(self) -> bool:
        """Whether the template writes an assistant's tool calls."""
        return self._call_form is not None

    @cached_property
    def _call_form(self) -> Callable[[Message], Message] | None:
        """The function that gives a calling message the form that the template writes, if any."""
        for form in (_as_given, _as_openai_sends_it):
            with suppress(ValueError):
                if THOUGHT in self._apply([PROBE[0], form(calling(THOUGHT, {"a": 1}))]):
                    return form
        return None

    def _apply(self, messages: Sequence[Message], generate: bool = False, tools: Tools = ()) -> str:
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


def left_out(template: ChatTemplate, messages: Sequence[Message], tools: Tools) -> str:
    """Say which message or call a template drops from a conversation, or return nothing.

    Each gets a mark, which is then looked for in what the template writes.
    """
    marked, subjects = list[Message](), {}
    for index, message in enumerate(messages):
        mark, calls = f"{QUESTION}{index}{QUESTION}", message.get("tool_calls")
        # What is said beside a call is a thought to some templates, which they drop on purpose.
        if calls:
            named = [call | {"function": call["function"] | {"name": mark}} for call in calls]
            marked.append({**message, "tool_calls": named})
            subjects[mark] = "its tool calls"
        elif message["content"]:
            marked.append(with_more_content(message, mark))
            subjects[mark] = f"its message of the role {message['role'][:40]}"
        else:
            marked.append(message)
    try:
        text = template.apply(marked, tools=tools)
    except ValueError:  # which is reported where the real messages are rendered
        return ""
    dropped = (subject for mark, subject in subjects.items() if mark not in text)
    return next((f"the chat template leaves out {x}. {HOW_TO_SUPPLY}" for x in dropped), "")


def template_of(processing_class: Any, has_tools: bool = False) -> str | None:
    """Return the template that a tokenizer or processor would choose, if it has any."""
    templates = processing_class.chat_template
    named = templates if isinstance(templates, dict) else {"default": templates}
    return (named.get("tool_use") if has_tools else None) or named.get("default")


def with_defaults(template: str, settings: Chat, today: date | None) -> str:
    """Return a template that needs neither the run's system message, nor its arguments or date."""
    lines = [
        f"set {name} = {name} if {name} is defined else {value!r}"
        for name, value in settings.arguments.items()
        if name != "chat_template"
    ]
    if settings.system:
        text = repr(settings.system)
        content = (
            f"{text} if messages[0].content is string else [{{'type': 'text', 'text': {text}}}]"
        )
        first = (
            f"[] if messages[0].role == 'system' else [{{'role': 'system', 'content': {content}}}]"
        )
        lines.append(f"set messages = ({first}) + messages | list")
    dated = _on_date(template, today) if today else template
    defaults = "".join(f"{{% {line} %}}" for line in lines)
    return f"{defaults}{_END_OF_DEFAULTS}{dated}" if lines else dated


def without_defaults(template: Any) -> Any:
    """Undo what `with_defaults` has put before a template, since a run has its own settings."""
    return template.rpartition(_END_OF_DEFAULTS)[2] if isinstance(template, str) else template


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


def calling(name: str, arguments: dict[str, Any], content: str = "") -> Message:
    """Return an assistant's message that calls one tool."""
    function = {"name": name, "arguments": arguments}
    call = {"type": "function", "id": CALL_ID, "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _as_given(message: Message) -> Message:
    return message


def _as_openai_sends_it(message: Message) -> Message:
    """Return a calling message with its arguments as JSON text."""
    calls = copy.deepcopy(message.get("tool_calls") or [])
    for function in (call["function"] for call in calls):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return {**message, "tool_calls": calls} if calls else message


def _with_typed_parts(message: Message) -> Message:
    """Return the message with its content as a list of parts, as processors' templates expect."""
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**message, "content": parts}
