"""Conversion between text and tokens, for SFT, sampling, scoring and prediction alike."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from lever_grpo.config.language import Chat
from lever_grpo.data.chat.conversations import MARKER, Conversation, Message
from lever_grpo.data.chat.tools import Tools
from lever_grpo.data.media import Medium
from lever_grpo.errors import UserError
from lever_grpo.models.vision.processor import MediaProcessor
from lever_grpo.rendering.chat_template import (
    ANSWER,
    HOW_TO_SUPPLY,
    PROBE,
    QUESTION,
    ChatTemplate,
    template_of,
    with_defaults,
)
from lever_grpo.rendering.reply_format import OPEN_THOUGHT, ReplyFormat
from lever_grpo.rendering.tokens import Rendered, Tokens, token_count_bound

_BREAK = "\ufdd0"  # a Unicode noncharacter, which escapes a control token by splitting it in two
_ZERO_WIDTH_SPACE = "\u200b"  # replaces `_BREAK` in a text that a processor will encode whole
_TAG = re.compile(r"<.+>|\[.+\]")  # an added token that is markup, and not a word or whitespace
_ANCHOR = 64  # characters before a text, which decide how its start is tokenised
_SYSTEM, _TOOL = ({"role": role, "content": QUESTION} for role in ("system", "tool"))


class Renderer:
    """Applies a model's chat template and tokenizer to prompts, and decodes completions.

    Control tokens are the special tokens that structure a conversation, such as `<|im_end|>`. Any
    that are typed in a row are escaped, and so read as plain text. Methods raise ValueError for a
    prompt that can't be rendered.
    """

    def __init__(
        self,
        tokenizer: Any,
        settings: Chat,
        model_end_ids: Sequence[int],
        processor: MediaProcessor | None = None,
        today: date | None = None,
    ) -> None:
        """Learn the template's markup. `today` is the date that it sees, if not the real one."""
        self.tokenizer = tokenizer
        self.settings = settings
        self.processor = processor
        self.today = today
        # The chat template is the processor's if there is one, and else the tokenizer's.
        self.processing_class = processor.hf_processor if processor else tokenizer
        self._template, self._reply_format, probe = None, ReplyFormat(), ""
        if template_of(self.processing_class) or "chat_template" in settings.arguments:
            self._template = ChatTemplate(self.processing_class, settings, today, bool(processor))
            self._reply_format = ReplyFormat.of_template(self._template, PROBE[:1])
            probe = self._template.apply(PROBE)
        special = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        self.end_of_turn = self._find_end_of_turn(special)
        self._end_text = None if self.end_of_turn is None else self.decode([self.end_of_turn])
        end_ids = (self.end_of_turn, tokenizer.eos_token_id, *model_end_ids)
        self.end_ids = list(dict.fromkeys(i for i in end_ids if i is not None))
        for messages in ([_SYSTEM, *PROBE], [*PROBE, _TOOL]):  # these roles may have tokens too
            with suppress(ValueError):
                probe += self._template.apply(messages) if self._template else ""
        placeholders = [*processor.placeholders.values()] if processor else []
        self.placeholder_ids = [special[text] for text in placeholders if text in special]
        framing_ids = {tokenizer.bos_token_id, tokenizer.pad_token_id, *self.end_ids}
        # Special tokens that don't structure the conversation, such as <think>, count as content.
        self._control = {
            text: i
            for text, i in special.items()
            if i in framing_ids or (text in probe and "think" not in text)
        }
        media_markup = self._media_markup("image") + self._media_markup("video")
        self._control |= {text: i for text, i in special.items() if text in media_markup}
        # Placeholders are escaped even if they are not tokens, since the processor expands them.
        patterns = map(re.escape, [*self._control, *placeholders])
        self._control_pattern = re.compile("|".join(patterns) or "(?!)")
        # Qwen's <tool_response>, for one, is an added token that is not marked as special.
        tags = filter(_TAG.fullmatch, map(str, tokenizer.added_tokens_decoder.values()))
        self._tag_pattern = re.compile(
            "|".join([self._control_pattern.pattern, *map(re.escape, tags)])
        )
        # Decoding keeps these control tokens at first, to find where a thought or answer starts.
        markup = self._reply_format.markup
        self._markup_tokens = [text for text in self._control if text in markup]
        kept_ids = {self._control[text] for text in self._markup_tokens}
        self._hidden_ids = set(self._control.values()) - kept_ids | set(self.end_ids)

    def render(
        self, prompt: Conversation, media: tuple[Medium, ...] = (), tools: Tools = ()
    ) -> Rendered:
        """Tokenise a prompt that may have media, with one placeholder for each medium."""
        if not media:
            return Rendered(tokens=self.encode_prompt(prompt, tools))
        if self.processor is None:
            raise ValueError(f"it has {media[0].kind}, and the model reads text alone")
        text = self._apply_template(self._messages(prompt), generate=True, tools=tools)
        return self.encode_with_media(text, media)

    def render_without_template(
        self, pieces: Sequence[str], images: tuple[Medium, ...]
    ) -> Rendered:
        """Tokenise pieces of text with an image between each two, without the chat template."""
        text = self._media_markup("image").join(map(self._escape, pieces))
        return self.encode_with_media((self.tokenizer.bos_token or "") + text, images)

    def expand(self, prompt: Rendered, texts: Sequence[str]) -> Tokens:
        """Return the prompt's tokens with each medium's placeholder replaced by one of `texts`."""
        if not prompt.media:
            return prompt.tokens
        assert self.processor is not None
        pieces = prompt.text.split(self.processor.placeholders[prompt.media[0].kind])
        pairs = zip(pieces, [*texts, ""], strict=True)
        return self._encode("".join(piece + text for piece, text in pairs))

    def save(self, folder: Path) -> None:
        """Save the tokenizer or processor, with a chat template that writes prompts as we do."""
        saved, own = self.processing_class, self.processing_class.chat_template
        if self._template:
            saved.chat_template = with_defaults(self._template.source, self.settings, self.today)
        try:
            saved.save_pretrained(folder)
        finally:
            saved.chat_template = own

    def decode_response(self, tokens: Sequence[int]) -> str:
        """Decode all of a rollout's turns as verl does: whole, but without special tokens."""
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the exact text of the tokens, special tokens included."""
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def encode_prompt(self, prompt: Conversation, tools: Tools = ()) -> Tokens:
        """Tokenise a prompt without media, ready for the model to continue.

        Messages go through the chat template. Plain text does so only under `chat.wrap_text`.
        """
        prompt = self._unwrapped(prompt)
        if not isinstance(prompt, str) or self.settings.wrap_text:
            text = self._apply_template(self._messages(prompt), generate=True, tools=tools)
            return self.encode_escaped(text)
        first = tuple(self.tokenizer("").input_ids[:1])
        bos = first if first == (self.tokenizer.bos_token_id,) else ()
        body = self.encode_escaped(prompt if self.settings.prerendered else self._escape(prompt))
        return body if body[:1] == bos else bos + body

    def encode_as_history(self, prompt: Conversation) -> Tokens | None:
        """Tokenise the prompt as the template writes it when a reply follows; None for plain text.

        Some templates write this differently from the generation prompt. A header that only adds to
        that is a part of the reply, and is left out.
        """
        if isinstance(self._unwrapped(prompt), str) and not self.settings.wrap_text:
            return None
        messages = self._messages(prompt)
        history = self._apply_template([*messages, PROBE[1]]).partition(ANSWER)[0]
        opening = self._apply_template(messages, generate=True)
        return self.encode_escaped(opening if history.startswith(opening) else history)

    def encode_completion(self, prompt: Conversation, completion: str) -> Tokens:
        """Tokenise a completion as the template writes it after `prompt`, up to its end token."""
        settings = self.settings
        is_chat = settings.wrap_text or settings.prerendered or not isinstance(prompt, str)
        ends = (self.end_of_turn if is_chat else None, self.tokenizer.eos_token_id, *self.end_ids)
        reply_format = self._format_after(self._unwrapped(prompt), completion)
        text = reply_format.write(self._escape(completion), self._end_text)
        tokens = self.encode_escaped(text, after=reply_format.opening)
        return (*tokens, next(i for i in ends if i is not None))

    def completion_bound(self, completion: str) -> int:
        """Return an upper bound on the length of `encode_completion`, without tokenising."""
        turns = self._reply_format.answered + self._reply_format.with_thought
        return token_count_bound(f"{turns}\n</think>\n\n{completion}")

    def decode_completion(self, tokens: Sequence[int], stop: Sequence[str] = ()) -> str:
        """Decode a completion without the template's markup, and cut it after any stop string.

        A thought is in `<think>` tags, however the model sets it apart.
        """
        text = self.decode([token for token in tokens if int(token) not in self._hidden_ids])
        text = self._reply_format.read(text, self._end_text)
        for control_token in self._markup_tokens:
            text = text.replace(control_token, "")
        ends = [text.index(string) + len(string) for string in stop if string in text]
        return text[: min(ends, default=len(text))]

    def without_control_tokens(self, text: str) -> str:
        """Return a text that the model wrote, less any control tokens in it."""
        return self._control_pattern.sub("", text)

    def has_control_token(self, text: str) -> bool:
        """Return whether the text holds a control token."""
        return bool(self._control_pattern.search(MARKER.sub("", text) if self.processor else text))

    def is_prerendered(self, prompt: Conversation) -> bool:
        """Return whether a prompt is taken as it is, with its control tokens."""
        return self.settings.prerendered and isinstance(self._unwrapped(prompt), str)

    @property
    def wraps_instructions(self) -> bool:
        """Whether a request in plain text, such as Alpaca's, goes through the chat template."""
        is_open = self.settings.wrap_text is None and not self.settings.prerendered
        return is_open and self._template is not None

    def _unwrapped(self, prompt: Conversation) -> Conversation:
        """Return the text of a lone message that holds a prerendered prompt, or else the prompt."""
        if self.settings.prerendered and not isinstance(prompt, str) and len(prompt) == 1:
            content = prompt[0]["content"]
            if isinstance(content, str) and self.has_control_token(content):
                return content
        return prompt

    def template_checks_content(self) -> bool:
        """Return whether the chat template may raise an error because of a message's text.

        Most templates check only roles. This searches the template's source for a mention of
        `content` just before a `raise_exception`.
        """
        source = self._template.source if self._template else ""
        return bool(re.search(r"content[^%]{0,200}%}[^%]{0,200}raise_exception", source))

    def ends_in_think_tag(self, prompt: Tokens) -> bool:
        """Return whether the prompt ends in a `<think>`, as some templates make it."""
        return bool(OPEN_THOUGHT.search(self.tokenizer.decode(prompt[-8:])))

    def _find_end_of_turn(self, special: Mapping[str, int]) -> int | None:
        """Return the special token with which the template ends a reply, if it has one."""
        if self._template is None:
            return None
        ending = self._reply_format.answered.rpartition(ANSWER)[2]
        ends = [i for i in self._encode(ending) if i in special.values()]
        if not ending.strip():  # as under GLM, whose turn lasts until the user's header
            with suppress(ValueError):
                next_turn = self._template.apply([*PROBE, PROBE[0]]).partition(ANSWER)[2].lstrip()
                ends = [i for text, i in special.items() if next_turn.startswith(text)]
        # A token that also closes the thought can't be where sampling stops.
        within_turn = self._encode(self._reply_format.markup)
        return min(ends, key=within_turn.__contains__, default=None)

    def _format_after(self, prompt: Conversation, completion: str) -> ReplyFormat:
        """Return the format of the reply to a prompt, or of the text that continues it."""
        if isinstance(prompt, str) and not self.settings.wrap_text:
            opening = self._reply_format.opening
            if not (self.settings.prerendered and opening and prompt.endswith(opening)):
                return ReplyFormat.of_text(prompt, completion)
        elif (messages := self._messages(prompt))[-1]["role"] == "assistant":
            return ReplyFormat.of_text(self._apply_template(messages, generate=True), completion)
        else:
            with suppress(ValueError):  # a template may take a prompt, and refuse it answered
                return ReplyFormat.of_template(self.required_template(), messages, completion)
        return ReplyFormat.of_template(self.required_template(), PROBE[:1], completion)

    def _messages(self, prompt: Conversation) -> list[Message]:
        """Return the prompt as escaped messages, led by `chat.system` if it has no system turn."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
        if self.settings.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.settings.system}, *messages]
        return list(map(self.escape_nested, messages))

    def _media_markup(self, kind: str) -> str:
        """Return what the template writes for an image or a video; "" if the model reads none."""
        if self.processor is None or not (placeholder := self.processor.placeholders.get(kind)):
            return ""
        if not (self._template and self._template.takes_parts):
            return placeholder
        before, after = ({"type": "text", "text": text} for text in (QUESTION, ANSWER))
        text = self._apply_template([{"role": "user", "content": [before, {"type": kind}, after]}])
        return text.partition(QUESTION)[2].partition(ANSWER)[0] or placeholder

    def _apply_template(
        self, messages: Sequence[Message], generate: bool = False, tools: Tools = ()
    ) -> str:
        return self.required_template().apply(messages, generate, self.escape_nested([*tools]))

    def required_template(self) -> ChatTemplate:
        """Return the chat template. Its absence is no fault of a row's, so it is a `UserError`."""
        if self._template is None:
            raise UserError(
                f"{self.tokenizer.name_or_path} has no chat template, which a conversation needs. "
                f"{HOW_TO_SUPPLY} Plain-text prompts need none, without chat.wrap_text."
            )
        return self._template

    def _escape(self, text: str, all_tags: bool = False) -> str:
        """Put a `_BREAK` inside each control token, so that a row's text can't open a turn."""
        pattern = self._tag_pattern if all_tags else self._control_pattern
        text = text.replace(_BREAK, "")
        return pattern.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)

    def escape_nested(self, value: Any, all_tags: bool = False) -> Any:
        """Escape every string in a message, keys included.

        A template may write any of them: the role, a name, a tool's arguments. `all_tags` also
        escapes the tags that a row may use, such as `<think>`, but a tool's output may not.
        """
        escape = partial(self.escape_nested, all_tags=all_tags)
        if isinstance(value, Mapping):
            return {escape(key): escape(value[key]) for key in value}
        if isinstance(value, list):
            return list(map(escape, value))
        return self._escape(value, all_tags) if isinstance(value, str) else value

    def encode_with_media(self, escaped: str, media: tuple[Medium, ...]) -> Rendered:
        """Tokenise escaped text, which must hold one placeholder for each medium."""
        assert self.processor is not None
        text = escaped.replace(_BREAK, _ZERO_WIDTH_SPACE)
        placeholder = self.processor.placeholders.get(media[0].kind)
        if not placeholder or text.count(placeholder) != len(media):
            raise ValueError(f"the model's chat template has no place for its {media[0].kind}")
        return Rendered(tokens=self._encode(text), media=media, text=text)

    def encode_escaped(self, escaped: str, after: str = "") -> Tokens:
        """Tokenise the pieces between `_BREAK`s separately, so that no token spans one.

        `after` is the text that comes before, if this does not start a sequence.
        """
        first, *rest = escaped.split(_BREAK)
        tokens = self._encode_following(after[-_ANCHOR:], first) if after else self._encode(first)
        return tokens + tuple(x for piece in rest for x in self._encode_following("\n", piece))

    def _encode_following(self, before: str, text: str) -> Tokens:
        """Tokenise a text as it is after another. Alone, SentencePiece would give it a space."""
        for anchor in (before, "\n"):
            start, whole = self._encode(anchor), self._encode(anchor + text)
            if whole[: len(start)] == start:
                return whole[len(start) :]
        return self._encode(text)

    def _encode(self, text: str) -> Tokens:
        """Tokenise text as it stands, adding no special tokens."""
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
