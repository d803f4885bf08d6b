"""Rows as prompts. Each is rendered, and its media decoded, before any training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lever_grpo import console
from lever_grpo.data.conversations import ChatRow, check_markers
from lever_grpo.data.media import Medium
from lever_grpo.data.records import BadRows
from lever_grpo.errors import UserError
from lever_grpo.policies.language.policy import Prompt
from lever_grpo.policies.language.renderer import Renderer
from lever_grpo.policies.language.vision.processor import Measure


@dataclass(frozen=True, eq=False, kw_only=True)
class Question(Prompt):
    row: ChatRow
    length: int  # in tokens, with its media at their longest


def questions(
    rows: Sequence[ChatRow], renderer: Renderer, limit: int, skip: bool
) -> list[Question]:
    """A prompt is never cut: one over the limit is a bad row."""
    bad, found = BadRows(skip), list[Question]()
    measures = renderer.processor.measure_all(rows) if renderer.processor else {}
    for row in rows:
        try:
            question = _question(len(found), row, renderer, measures)
            if (length := question.length) > limit:
                raise ValueError(f"the prompt has {length} tokens, and the limit is {limit}")
            found.append(question)
        except ValueError as error:
            bad.add(f"{row.where}: {error}.")
    bad.report()
    if rows and not found:
        raise UserError(f"None of {len(rows)} prompts can be used, such as {rows[0].where}.")
    if typed := [row for row in rows if renderer.has_control_token(row.input)]:
        console.warn(
            f"{len(typed)} prompts hold chat control tokens, which are read as plain text. One is "
            f"{typed[0].where}. If the template is applied already, set chat.prerendered=true."
        )
    return found


def _question(
    number: int, row: ChatRow, renderer: Renderer, measures: dict[Medium, Measure | str]
) -> Question:
    if renderer.processor and not row.media:
        check_markers(row.input, ())
    rendered = renderer.render(row.prompt, row.media)
    length = len(rendered.tokens)
    for medium in reversed(row.media):
        if isinstance(measure := measures[medium], str):
            raise ValueError(measure)
        length, row = length + measure.tokens - 1, replace(row, seen_size=measure.seen_size)
    return Question(id=number, task=row.task, row=row, length=length, **vars(rendered))
