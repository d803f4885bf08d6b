"""Comparing a reply with a true answer, as every recipe does. Numbers are compared as numbers."""

import re
from collections import Counter
from fractions import Fraction
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,99})(?:\.\d{1,99})?|\.\d{1,99}"
_NUMBER = (
    rf"[-+\N{{MINUS SIGN}}]?(?:\d{{1,99}}/[1-9]\d{{,99}}|(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}})?)"
)
# A sign counts unless it joins two words, as in 1990-1995. A relation is a part of its number.
_WORD = re.compile(rf"(?<![\w.])([<>\u2264\u2265]=? ?)?({_NUMBER})(?![^\W_]|\.\d)|[^\W_]+")
_TRUTH_KEYS = ("target", "text", "answer", "answers", "ground_truth", "aliases")


def number_in(text: str) -> Fraction | None:
    """Return the number that a text is, or None. One with leading zeros, as 007, is a code."""
    if not re.fullmatch(_NUMBER, text) or re.match(r"0\d", text):
        return None
    return Fraction(text.replace(",", "").replace("\N{MINUS SIGN}", "-"))


def normalise_label(text: str) -> str:
    """Fold a label's case, collapse its spaces, and strip its outer quotes and final full stops.

    This is gentler than VQA's rules, which would erase the label `A` and make `C++` equal `C`.
    """
    text = " ".join(text.casefold().split())
    return text.rstrip(".").strip("\"' ").rstrip(".") or text


def answer_key(text: str) -> object:
    """Return a key that is equal for one answer in any case, spacing, quotes or notation."""
    label = normalise_label(text)
    number = number_in(label)
    return label if number is None else number


def accepted_answers(truth: Any) -> list[str]:
    """Return the answers that a row's cell accepts, without any thought. A blank one has none.

    A list of texts accepts each, and so does one that verl or SQuAD keeps in a dict. A list of
    numbers is one answer.
    """
    if isinstance(truth, dict) and any(key in truth for key in _TRUTH_KEYS):
        return accepted_answers([truth.get(key) for key in _TRUTH_KEYS])
    is_list = isinstance(truth, list | tuple)
    if is_list and (len(truth) < 2 or not all(isinstance(item, int | float) for item in truth)):
        return [answer for item in truth for answer in accepted_answers(item)]
    text = str(truth).rpartition("</think>")[2].strip()
    return [] if truth is None or truth != truth or not text else [text]


def words(text: str) -> list[str]:
    """Split a text into lower-case words, and numbers that keep their sign and their size."""
    found = []
    for match in _WORD.finditer(text.casefold()):
        number = number_in(match[2] or "")
        found.append(match[0] if number is None else f"{(match[1] or '').strip()}{number}")
    return found


def token_f1(text: str, reference: str) -> float:
    """Return the F1 score of the words that two texts share, from 0 to 1, ignoring their order."""
    predicted, expected = Counter(words(text)), Counter(words(reference))
    return 2 * (predicted & expected).total() / max(predicted.total() + expected.total(), 1)
