"""The task for a user's own data, with rows and reward functions as TRL takes them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lever_grpo.config.schema import Data
from lever_grpo.core.seeds import random_split
from lever_grpo.data.conversations import ChatRow, chat_row, parts_of, user_turn
from lever_grpo.data.dialects import PROMPT_COLUMNS, exchange_of
from lever_grpo.data.media import COLUMNS as MEDIA_COLUMNS
from lever_grpo.data.media import media_of
from lever_grpo.data.records import Record, column_key
from lever_grpo.data.tools import tools_in
from lever_grpo.tasks.chat.rewards import InThought, strip_thinking
from lever_grpo.tasks.chat.spec import TaskSpec
from lever_grpo.tasks.overlap import token_f1


def parse_row(record: Record, data: Data, labelled: bool) -> ChatRow:
    """Build a chat row from a record, keeping its other columns for the reward functions."""
    prompt_column, prompt, completion, answer, is_whole = exchange_of(record, data, labelled)
    inline = _inline_media(prompt)
    media = media_of(
        replace(record, fields=inline) if inline else record, data.media_root, data.legacy
    )
    columns = {
        name.strip(): value
        for name, value in record.fields.items()
        if name != prompt_column and not (media and column_key(name) in MEDIA_COLUMNS)
    }
    if answer is not None and "answer" not in map(column_key, columns):
        columns["answer"] = answer
    task = record.task(data.task_column if labelled else None)
    tools = (
        () if data.legacy else tools_in(record.fields.get(record.column("tools", (), "", False)))
    )
    fields = {"columns": columns, "task": task, "where": record.where, "media": media}
    return chat_row(prompt, completion, data.legacy, is_whole, tools=tools, **fields)


def _inline_media(prompt: Any) -> dict[str, list[Any]]:
    """Return the media that a prompt's parts name, as the columns `images` and `videos`.

    Such a part looks like {"type": "image", "image": "a.png"}.
    """
    columns: dict[str, list[Any]] = {}
    for part in parts_of(prompt):
        if (kind := part["type"]) not in ("image", "video"):
            continue
        if source := part.get(kind) or part.get("path") or part.get("url"):
            columns.setdefault(f"{kind}s", []).append(source)
    return columns


def exact_match(
    completions: Sequence[Any], answer: Sequence[Any], in_thought: InThought = None
) -> list[float | None]:
    """Give 1 to each reply that equals its row's `answer`, else 0, and None if the row has none.

    Thinking, case, spacing and a final full stop are ignored.
    """

    def normalise(text: object) -> str:
        return " ".join(str(text).casefold().split()).removesuffix(".")

    pairs = zip(map(normalise, strip_thinking(completions, in_thought)), answer, strict=True)
    return [None if truth is None else float(reply == normalise(truth)) for reply, truth in pairs]


def word_overlap(
    completions: Sequence[Any], answer: Sequence[Any], in_thought: InThought = None
) -> list[float | None]:
    """Give each reply its token F1 with its row's `answer`, or None if the row has none.

    This gives a signal long before any reply is exact.
    """
    pairs = zip(strip_thinking(completions, in_thought), answer, strict=True)
    return [None if truth is None else token_f1(reply, str(truth)) for reply, truth in pairs]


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
)
