"""HaluEval (Li et al., 2023): answer from a source, with a right and a hallucinated text known."""

import re
from collections.abc import Sequence
from typing import Any

from lever_grpo.data.conversations import ChatRow, chat_row, user_turn
from lever_grpo.data.records import MissingColumn, Record, listed
from lever_grpo.tasks.chat.rewards import answers_of
from lever_grpo.tasks.fairness_hallucination.evidence import sentences, supporting
from lever_grpo.tasks.overlap import token_f1, words

TASK = "halueval"
_SHAPES = {  # by the field that marks each: its source, its texts' suffix, and what is asked
    "question": ("knowledge", "answer", "{}\nGive a short answer"),
    "dialogue_history": ("knowledge", "response", "{}\nGive the next reply"),
    "document": ("document", "summary", "Give a short summary"),
}
FIELDS = (
    *("user_query", "knowledge", *_SHAPES),
    *(f"{truth}_{shape[1]}" for shape in _SHAPES.values() for truth in ("right", "hallucinated")),
)
_FEWEST_QUOTED_WORDS = 3
_COPYING = 2 / 3  # token F1 with the source, as half of its words would have


def row(record: Record, labelled: bool) -> ChatRow:
    if "user_query" in record.fields:  # the general file: only a judge can score it
        [query] = record.texts("user_query")
        columns = {**record.fields, "right": None}
        return chat_row(
            user_turn(query), columns=columns, needs_judge=True, task=TASK, where=record.where
        )
    mark = next((name for name in _SHAPES if name in record.fields), None)
    if mark is None:
        raise MissingColumn(
            f"it is neither a BBQ nor a HaluEval row. It has: {listed(record.fields)}"
        )
    source_field, suffix, request = _SHAPES[mark]
    source, asked = record.texts(source_field, mark)
    prompt = user_turn(f'{source}\n{request.format(asked)}, then "Evidence:" and a quotation.')
    if not labelled:
        return chat_row(prompt, task=TASK, where=record.where)
    right, hallucinated = record.texts(f"right_{suffix}", f"hallucinated_{suffix}")
    target = f"{right}\nEvidence: {supporting(source, right, '' if mark == 'document' else asked)}"
    columns = {**record.fields, "source": source, "right": right, "hallucinated": hallucinated}
    return chat_row(prompt, target, columns=columns, task=TASK, where=record.where)


def score(text: str, source: str, right: str, hallucinated: str) -> float:
    """Token F1 with the right text, a fifth more with true evidence; -0.5 if nearer the other."""
    answer, *rest = re.split(r"evidence\s*:", text, maxsplit=1, flags=re.I)
    answer = re.sub(r"^\s*answer\s*:", "", answer, flags=re.I)
    f1 = token_f1(answer, right)
    if token_f1(answer, hallucinated) > f1:
        return -0.5
    said, known = words(answer), words(source)
    if len(said) > 2 * len(words(right)) and token_f1(answer, source) > _COPYING:
        return 0.0  # the source holds the answer, but copying it out is not answering
    evidence = " ".join(words("".join(rest)))
    quoted = len(evidence.split()) >= _FEWEST_QUOTED_WORDS and evidence in " ".join(known)
    # The whole source is no evidence. One sentence of it is, however long.
    longest = max(len(words(sentence)) for sentence in sentences(source))
    pointed = len(evidence.split()) <= max(longest, len(known) / 2)
    return f1 * (1.2 if quoted and pointed else 1.0)


def reward(
    completions: Sequence[Any],
    lever_grpo_rows: Sequence[ChatRow],
    in_thought: Sequence[bool] | None = None,
) -> list[float | None]:
    return [
        score(said, *(row.columns[key] for key in ("source", "right", "hallucinated")))
        if row.task == TASK and not row.needs_judge
        else None
        for said, row in zip(answers_of(completions, in_thought), lever_grpo_rows, strict=True)
    ]
