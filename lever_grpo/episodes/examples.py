"""Turning rows into prompt examples. A row that can't be used is found before any training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from lever_grpo.config.schema import Data
from lever_grpo.core.lazy import Lazy
from lever_grpo.data.chat.conversations import ChatRow, check_markers
from lever_grpo.data.omissions import report_omission
from lever_grpo.data.records import BadRows
from lever_grpo.errors import UserError
from lever_grpo.policies.language.policy import Prompt
from lever_grpo.rendering.chat_template import left_out
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Tokens, token_count_bound
from lever_grpo.runtime import console

EAGER_ROWS = 1000  # this many rows at the start are always tokenised at once


@dataclass(frozen=True, eq=False, kw_only=True)
class PromptExample(Prompt):
    """A row with its prompt's tokens, which may be computed when they are first read."""

    tokens: Lazy[Tokens] = Lazy()  # type: ignore[assignment]
    row: ChatRow
    media_tokens: int = 0  # the most tokens that expanding its media's placeholders can add
    length_bound: int  # an upper bound on `length`, which needs no tokenising

    @property
    def length(self) -> int:
        """The prompt's length in tokens, with its media at their longest."""
        return len(self.tokens) + self.media_tokens

    @property
    def where(self) -> str:
        return self.row.where


def build_examples(
    rows: Sequence[ChatRow],
    renderer: Renderer,
    limit: int,
    data: Data,
    cache_dir: str | None = None,
) -> list[PromptExample]:
    """Build an example from each row. A bad row raises UserError, or is skipped.

    A prompt is never truncated: one of more than `limit` tokens is a bad row. The sizes of the
    rows' media are kept in `cache_dir`, if given, so that a later call need not decode them.
    """
    bad_rows, builder = BadRows(data.skip_bad_rows), PromptBuilder(rows, renderer, limit, cache_dir)
    examples: list[PromptExample] = []
    for row in rows:
        try:
            examples.append(builder.build(len(examples), row))
        except ValueError as error:
            bad_rows.add(f"{row.where}: {error}.")
            continue
        omission = builder.omission_in(examples[-1].row)
        if omission:
            report_omission(data, row.where, omission)
    bad_rows.report()
    if rows and not examples:
        raise UserError(f"None of {len(rows)} prompts can be used, such as {rows[0].where}.")
    if escaped := builder.rows_with_control_tokens:
        console.warn(
            f"{len(escaped)} prompts hold chat control tokens, which are read as plain text. One "
            f"is {escaped[0].where}. If the template is applied already, set "
            "chat.prerendered=true, and give each prompt as one text."
        )
    return examples


class PromptBuilder:
    """Builds examples, leaving the prompts that are sure to be valid to be tokenised on first use.

    Tokenising a million prompts takes minutes, even in batches. A prompt is sure to be valid if the
    template has accepted one of the same structure, and if it would fit the limit even at one token
    for each byte.
    """

    def __init__(
        self, rows: Sequence[ChatRow], renderer: Renderer, limit: int, cache_dir: str | None = None
    ) -> None:
        self.renderer, self.limit = renderer, limit
        processor = renderer.processor
        self.media_sizes = processor.measure_all(rows, cache_dir) if processor else {}
        self.rows_with_control_tokens: list[ChatRow] = []
        # The shortest length seen for each structure, which bounds what the template adds to it.
        self.overheads: dict[object, int] = {}
        self.omissions: dict[object, str] = {}  # by the outline of a conversation
        self.may_defer = not renderer.template_checks_content()
        self.tokenise = partial(_tokenise, renderer)

    def build(self, index: int, row: ChatRow) -> PromptExample:
        """Return the row's example, with `index` as its id. Raises ValueError for a bad row."""
        if row.is_instruction and self.renderer.wraps_instructions:
            row = replace(row, prompt=row.messages)
        has_control_token = self.renderer.has_control_token(row.input)
        if has_control_token and not self.renderer.is_prerendered(row.prompt):
            self.rows_with_control_tokens.append(row)
        if self.renderer.processor and not row.media:
            check_markers(row.input, ())
        structure = None if has_control_token else _structure(row)
        overhead = self.overheads.get(structure, self.limit)
        bound = overhead + token_count_bound(row.input)
        if self.may_defer and index >= EAGER_ROWS and bound <= self.limit:
            return PromptExample(
                id=index, task=row.task, row=row, tokens=self.tokenise, length_bound=bound
            )
        rendered, extra = self.renderer.render(row.prompt, row.media, row.tools), 0
        for medium in reversed(row.media):  # so that the row keeps its first medium's size
            if isinstance(size := self.media_sizes[medium], str):
                raise ValueError(size)
            extra, row = extra + size.tokens - 1, replace(row, seen_size=size.seen_size)
        if (length := len(rendered.tokens) + extra) > self.limit:
            raise ValueError(f"the prompt has {length} tokens, and the limit is {self.limit}")
        if structure is not None:
            self.overheads[structure] = min(overhead, length)
        return PromptExample(
            id=index,
            task=row.task,
            row=row,
            media_tokens=extra,
            length_bound=length,
            **vars(rendered),
        )

    def omission_in(self, row: ChatRow) -> str:
        """Say what the chat template leaves out of a row's conversation, or return nothing."""
        messages = row.dialogue.messages if row.dialogue else row.prompt
        if isinstance(messages, str) or self.renderer.is_prerendered(row.prompt):
            return ""
        outline = tuple((x["role"], bool(x["content"]), "tool_calls" in x) for x in messages)
        if outline not in self.omissions:
            template = self.renderer.required_template()
            self.omissions[outline] = left_out(template, messages, row.tools)
        return self.omissions[outline]


def _tokenise(renderer: Renderer, example: PromptExample) -> Tokens:
    """Tokenise a prompt on its first use, raising UserError with its row if that fails."""
    try:
        return renderer.encode_prompt(example.row.prompt, example.row.tools)
    except ValueError as error:
        raise UserError(f"{example.row.where}: {error}.") from None


def _structure(row: ChatRow) -> object:
    """Return a key that is equal for prompts that differ only in their messages' text.

    It is None for a prompt that must always be rendered: one with media, or one that ends in an
    assistant message, whose text has to be found in the template's output to be continued.
    """
    if isinstance(row.prompt, str):
        return f"text {row.tools}"
    if row.media or row.prompt[-1]["role"] == "assistant":
        return None
    turns = [x["role"] if len(x) == 2 else str({**x, "content": ""}) for x in row.prompt]
    return (*turns, str(row.tools))
