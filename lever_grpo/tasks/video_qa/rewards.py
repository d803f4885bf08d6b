"""Rewards for replies whose answer block names items of a menu by number, as in `(2)`."""

import re
from collections.abc import Sequence
from typing import Any

from lever_grpo.episodes.rewards.combined import InThought, block, full_texts
from lever_grpo.tasks.grading import words


def think_format(completions: Sequence[Any], in_thought: InThought = None) -> list[float]:
    """Give 0.3 for a think block, 0.3 for an answer block, and 0.4 more for both in that order."""

    def score(text: str) -> float:
        think, answer = block("think", text), block("answer", text)
        in_order = think and answer and think.end() <= answer.start()
        return (3 * bool(think) + 3 * bool(answer) + 4 * bool(in_order)) / 10

    return list(map(score, full_texts(completions, in_thought)))


def answer_format(completions: Sequence[Any]) -> list[float]:
    """Give 1 to each completion that has an `<answer>...</answer>` block, and else 0."""
    return [float(bool(block("answer", text))) for text in full_texts(completions)]


def menu_accuracy(completions: Sequence[Any], answer: Sequence[str]) -> list[float]:
    """Give the IoU between the menu ids in each completion's first answer block and the true ones.

    Where the true answer has no ids, give 1 if the two have the same words and numbers, and else 0.
    """

    def score(text: str, truth: str) -> float:
        match, in_tags = block("answer", text), block("answer", truth)
        truth = in_tags[1] if in_tags else truth
        true_ids = menu_ids(truth)
        if match is None:
            return 0.0
        if not true_ids:
            return float(_normalise(match[1]) == _normalise(truth))
        return len(menu_ids(match[1]) & true_ids) / len(menu_ids(match[1]) | true_ids)

    return list(map(score, full_texts(completions), answer))


def menu_ids(text: str) -> frozenset[int]:
    """Return the numbers that a text gives in brackets, such as the 2 of `(2)`."""
    return frozenset(map(int, re.findall(r"\(\s*(\d{1,9})\s*\)", text)))


def answer_key(answer: str) -> object:
    """Return a key that is equal for answers that `menu_accuracy` treats as the same."""
    return menu_ids(answer) or _normalise(answer)


def _normalise(text: str) -> str:
    """Return a text's words and numbers in one form, or the stripped text if it has no words."""
    return " ".join(words(text)) or text.strip()
