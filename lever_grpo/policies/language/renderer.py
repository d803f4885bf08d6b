"""Text to tokens and back. SFT, sampling, scoring and prediction all come through here."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from lever_grpo.config.language import Chat
from lever_grpo.data.conversations import Conversation, Message

Tokens = tuple[int, ...]

# Unicode's noncharacters, which no real text holds.
_MARK, _ANSWER, _QUESTION = "\ufdd0", "\ufdd1", "\ufdd2"
_PROBE = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]


class Renderer:
    """Raises ValueError for a prompt that it can't render."""

    def __init__(self, tokenizer: Any, settings: Chat, model_end_ids: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        special = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        probe = self._template(_PROBE, opened=False) if tokenizer.chat_template else ""
        after_answer = self._encode(probe.partition(_ANSWER)[2])
        self.end_of_turn = next((i for i in after_answer if i in special.values()), None)
        ends = (self.end_of_turn, tokenizer.eos_token_id, *model_end_ids)
        self.end_ids = list(dict.fromkeys(i for i in ends if i is not None))
        # Control tokens shape the conversation. Other special tokens, such as <think>, are content.
        framing = {tokenizer.bos_token_id, tokenizer.pad_token_id, *self.end_ids}
        self._control = {
            text: i
            for text, i in special.items()
            if i in framing or (text in probe and "think" not in text)
        }
        self._control_pattern = re.compile("|".join(map(re.escape, self._control)) or "(?!)")

    def prompt(self, prompt: Conversation) -> Tokens:
        """Plain text is continued as it stands, and messages go through the chat template."""
        if isinstance(prompt, str) and not self.settings.wrap_text:
            lead = self.tokenizer("").input_ids[:1]
            start = lead if lead == [self.tokenizer.bos_token_id] else []
            body = self._encode_marked(
                prompt if self.settings.prerendered else self._mark_control(prompt)
            )
            return body if list(body[:1]) == start else (*start, *body)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
        if self.settings.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.settings.system}, *messages]
        marked = [{**one, "content": self._mark_control(one["content"])} for one in messages]
        return self._encode_marked(self._template(marked, opened=True))

    def target(self, prompt: Conversation, completion: str) -> Tokens:
        """What sampling should write after `prompt`: the completion, then one end token."""
        is_chat = (
            self.settings.wrap_text or self.settings.prerendered or not isinstance(prompt, str)
        )
        if self.opens_a_thought(self.prompt(prompt)):
            completion = re.sub(r"^\s*<think>\s*", "", completion)
        end = (self.end_of_turn if is_chat else None, self.tokenizer.eos_token_id, *self.end_ids)
        body = self._encode_marked(self._mark_control(completion))
        return (*body, next(i for i in end if i is not None))

    def text(self, tokens: Sequence[int], stop: Sequence[str] = ()) -> str:
        """A completion without its control tokens, and with nothing after a stop string."""
        control = self._control.values()
        shown = [token for token in tokens if token not in control and token not in self.end_ids]
        text: str = self.tokenizer.decode(shown, clean_up_tokenization_spaces=False)
        ends = [text.index(one) + len(one) for one in stop if one in text]
        return text[: min(ends, default=len(text))]

    def has_control_token(self, text: str) -> bool:
        return not self.settings.prerendered and bool(self._control_pattern.search(text))

    def opens_a_thought(self, prompt: Tokens) -> bool:
        """Whether the template itself has written the `<think>`."""
        return bool(re.search(r"<think>\s*$", self.tokenizer.decode(prompt[-8:])))

    def _template(self, messages: Sequence[Message], opened: bool) -> str:
        if not self.tokenizer.chat_template:
            raise ValueError("the prompt is a conversation, and the model has no chat template")
        continues = opened and messages[-1]["role"] == "assistant"
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=opened and not continues,
                continue_final_message=continues,
                **self.settings.arguments,
            )
        except TemplateError as error:
            raise ValueError(f"the chat template refuses it: {error}") from None
        return text

    def _mark_control(self, content: str) -> str:
        """Break up the control tokens typed in a row, so that they can't open a turn."""
        clean = content.replace(_MARK, "")
        return self._control_pattern.sub(lambda found: found[0][0] + _MARK + found[0][1:], clean)

    def _encode_marked(self, text: str) -> Tokens:
        return tuple(token for piece in text.split(_MARK) for token in self._encode(piece))

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return ids
