"""The task for a user's own data, with rows and reward functions as TRL takes them."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from lever_grpo.config.schema import Data
from lever_grpo.core.seeds import random_split
from lever_grpo.data.chat.conversations import ChatRow, chat_row, parts_of, user_turn
from lever_grpo.data.chat.dialects import PROMPT_COLUMNS, exchange_of
from lever_grpo.data.chat.tools import tools_in, without_nulls
from lever_grpo.data.media import COLUMNS as MEDIA_COLUMNS
from lever_grpo.data.media import Medium, media_of
from lever_grpo.data.omissions import report_omission
from lever_grpo.data.prompt_columns import with_columns
from lever_grpo.data.records import Record, column_key
from lever_grpo.data.rows import Row
from lever_grpo.episodes.rewards.combined import InThought, strip_thinking
from lever_grpo.tasks.chat.spec import TaskSpec
from lever_grpo.tasks.grading import accepted_answers, answer_key, token_f1

_PLACEHOLDER = re.compile("<ref-object>|<bbox>")  # in ms-swift's rows for grounding


def parse_row(record: Record, data: Data, labelled: bool) -> ChatRow:
    """Build a chat row from a record, keeping its other columns for the reward functions."""
    exchange = exchange_of(record, data, labelled)
    media = _media(exchange.prompt, record, data)
    joined = with_columns(exchange.prompt, record, data.prompt_columns)
    columns = {
        name.strip(): value
        for name, value in record.fields.items()
        if name != exchange.column and not (media and column_key(name) in MEDIA_COLUMNS)
    }
    column = record.column(None, ("answer", "answers", "answerkey"), "", required=False)
    if exchange.answer is not None and column_key(column) != "answer":
        columns["answer"] = exchange.answer
    elif column and joined.columns:
        columns["answer"] = _by_letter(record.fields[column], joined.options)
    tools = record.fields.get(record.column("tools", (), "", required=False))
    is_undesirable = record.fields.get("label") is False  # in TRL's unpaired preferences
    is_composed = bool(joined.columns) and column_key(exchange.column) != "prompt"
    row = chat_row(
        joined.prompt,
        None if is_undesirable else exchange.completion,
        exchange.is_whole,
        tools=tools_in(without_nulls(tools) if record.is_padded else tools),
        columns=columns,
        prompt_column=exchange.column.strip() if isinstance(exchange.prompt, str) else "",
        joined=joined.columns,
        answer_is_reply=exchange.is_whole and column_key(column) != "answer",
        is_instruction=exchange.is_instruction or is_composed,
        task=record.task(data.task_column if labelled else None),
        where=record.where,
        media=media,
    )
    slot = record.fields.get("objects") and _PLACEHOLDER.search(row.text)
    if slot:
        unfilled = f"its placeholder {slot[0]} is not filled in from objects."
        report_omission(data, record.where, f"{unfilled} Write the values there.")
    return row


def _by_letter(truth: Any, options: Sequence[str]) -> Any:
    """Return the letter of the option that a truth numbers from 0, or else the truth as it is."""
    if not (options and str(truth).isdecimal()) or (isinstance(truth, str) and truth in options):
        return truth
    if int(truth) >= len(options):
        raise ValueError(
            f"its answer is {truth}, and its options count from 0 to {len(options) - 1}"
        )
    return ascii_uppercase[int(truth)]


def _media(prompt: Any, record: Record, data: Data) -> tuple[Medium, ...]:
    """Return the media that a prompt's parts name, or else those in the record's columns.

    Such a part looks like {"type": "image", "image": "a.png"}.
    """
    inline: dict[str, list[Any]] = {}
    for part in parts_of(prompt):
        kind = part["type"]
        source = part.get(kind) or part.get("path") or part.get("url")
        if kind in ("image", "video") and source:
            inline.setdefault(f"{kind}s", []).append(part | {kind: source})
    media = media_of(record, data)
    if not inline:
        return media
    in_parts = media_of(replace(record, fields=inline), data)
    if not {medium.key for medium in media} <= {medium.key for medium in in_parts}:
        report_omission(
            data, record.where, "its messages name media, so those of its columns are not shown."
        )
    return in_parts


def exact_match(
    completions: Sequence[Any], answer: Sequence[Any], in_thought: InThought = None
) -> list[float | None]:
    """Give 1 to each reply that equals its row's `answer`, else 0, and None if the row has none.

    Thinking, case, spacing, quotes, a final full stop and a number's notation are ignored.
    """

    def is_same(reply: str, truth: str) -> float:
        return float(answer_key(reply) == answer_key(truth))

    return _best_scores(is_same, strip_thinking(completions, in_thought), answer)


def word_overlap(
    completions: Sequence[Any], answer: Sequence[Any], in_thought: InThought = None
) -> list[float | None]:
    """Give each reply its token F1 with its row's `answer`, or None if the row has none.

    This gives a signal long before any reply is exact.
    """
    return _best_scores(token_f1, strip_thinking(completions, in_thought), answer)


def _best_scores(
    score: Callable[[str, str], float], replies: Sequence[str], truths: Sequence[Any]
) -> list[float | None]:
    """Return each reply's best score against the answers that its row accepts."""
    return [
        max((score(reply, answer) for answer in accepted_answers(truth)), default=None)
        for reply, truth in zip(replies, truths, strict=True)
    ]


def _stated_answer(row: Row) -> object:
    """Return a row's accepted answers. A reply to imitate is no truth, since many may be right."""
    cells = [value for name, value in row.columns.items() if column_key(name) == "answer"]
    if not cells or (isinstance(row, ChatRow) and row.answer_is_reply):
        return None
    return frozenset(map(answer_key, accepted_answers(cells[0]))) or None


def make_sample_data(seed: int) -> dict[str, list[dict[str, Any]]]:
    """Generate splits of questions whose answer is one word.

    The model already knows the answer, and has to learn to say no more than that.
    """
    people = ["Ann", "Ben", "Eva", "Joe", "Mia", "Tom"]
    colours = ["red", "blue", "green", "black", "white", "yellow"]
    things = ["car", "hat", "bike", "door", "cup", "coat", "boat", "pen"]
    rows = [
        {
            "prompt": user_turn(f"{who} has a {colour} {thing}. What colour is it? Say one word."),
            "completion": colour,
            "answer": colour,
        }
        for who, colour, thing in itertools.product(people, colours, things)
    ]
    return random_split(rows, {"train": 160, "val": 28, "test": 100}, seed)


SPEC = TaskSpec(
    headers=PROMPT_COLUMNS,
    row=parse_row,
    sample_data=make_sample_data,
    rewards={"exact_match": exact_match, "word_overlap": word_overlap},
    truth=_stated_answer,
    own_columns=("answer", "completion", "tools", "reward_model", "environment", "episode"),
)
