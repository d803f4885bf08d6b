"""Rewards for an answer block that names items of a menu by their numbers."""

import re
from collections.abc import Sequence
from typing import Any

from lever_grpo.tasks.chat.rewards import block, whole_texts
from lever_grpo.tasks.overlap import words

Flags = Sequence[bool] | None


def think_format(completions: Sequence[Any], in_thought: Flags = None) -> list[float]:
    """0.3 for a think block, 0.3 for an answer block, and 0.4 more if they come in that order."""

    def one(text: str) -> float:
        think, answer = block("think", text), block("answer", text)
        in_order = think and answer and think.end() <= answer.start()
        return (3 * bool(think) + 3 * bool(answer) + 4 * bool(in_order)) / 10

    return list(map(one, whole_texts(completions, in_thought)))


def answer_format(completions: Sequence[Any]) -> list[float]:
    return [float(bool(block("answer", text))) for text in whole_texts(completions, None)]


def menu_accuracy(completions: Sequence[Any], answer: Sequence[str]) -> list[float]:
    """The IoU of the first answer block's ids with the true ones, or else the texts' match."""

    def one(text: str, truth: str) -> float:
        found, wanted = block("answer", text), menu_ids(truth)
        if found is None:
            return 0.0
        if not wanted:
            return float(_plain(found[1]) == _plain(truth))
        return len(menu_ids(found[1]) & wanted) / len(menu_ids(found[1]) | wanted)

    return list(map(one, whole_texts(completions, None), answer))


def menu_ids(text: str) -> frozenset[int]:
    return frozenset(map(int, re.findall(r"\(\s*(\d{1,9})\s*\)", text)))


def meaning(answer: str) -> object:
    """Equal for answers that score the same."""
    return menu_ids(answer) or _plain(answer)


def _plain(text: str) -> str:
    return " ".join(words(text)) or text.strip()
