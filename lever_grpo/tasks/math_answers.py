"""Finding the answer in a maths reply or solution, and having math-verify read and compare it."""

import logging
import math
import re
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

# math-verify's reading of an answer: a SymPy object if it could make one, and then its text.
Answer = tuple[Any, ...]

NUMBER = (
    r"-?\$?-?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|(?: \d+)?/\d+)?|\.\d+)"
    r"(?:[eE][-+]?\d{1,3})?"
)
_RELATIVE_ERROR = 1e-5  # that a rounded decimal may have
_SECONDS = 2  # for one reading or comparison, after which the answer counts as wrong
_ANSWER_CHARACTERS = 1000  # math-verify's patterns take quadratic time on longer texts
_BOX = re.compile(r"\\boxed\s*\{")
# GSM8K's mark, before a number or LaTeX. `#### 1. Add them` is a Markdown heading.
_HASHES = re.compile(
    rf"####[ \t]*(?!\d+[.):] +\S)(?:(?P<number>{NUMBER})(?![\d\\^!]|\.\d)|(?P<latex>[$\\\d].*))"
)
_MIXED_NUMBER = re.compile(r"(?<![\d.,/^])(\d{1,9}) (\d{1,9})/(\d{1,9})(?!\d)")
_E_NOTATION = re.compile(r"(?<![\w.])\d{1,99}(?:\.\d{1,99})?[eE][-+]?\d{1,3}(?![\w^])")
_ARITHMETIC = re.compile(r"\d[\s)]*(?:[-+*\N{MULTIPLICATION SIGN}]|\\times|\\cdot)[\s(]*\d")
_TEXT_COMMAND = re.compile(r"\\(?:text|mbox|mathrm)\w*\s*\{[^{}]*\}")
_WORD = re.compile(r"(?:^|\s)[^\W\d_]{4,}\s|\s[^\W\d_]{4,}")
_IN_BOX = [LatexExtractionConfig(try_extract_without_anchor=False, boxed_match_priority=0)]

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it prints each text that times out


def is_right(reply: str, truth: str) -> bool:
    """Say whether a reply's answer equals the true one, which may end a worked solution."""
    expected, given = true_answer(truth), marked_answer(reply)
    if given is None:
        given = _read(
            reply[-_ANSWER_CHARACTERS:], [LatexExtractionConfig(), ExprExtractionConfig()]
        )
        if _is_left_to_compute(given, expected):
            return False
    is_equal = verify([*expected], [*given], timeout_seconds=_SECONDS)
    return bool(is_equal) and not _differ_in_size(expected[0], given[0])


def _differ_in_size(expected: Any, given: Any) -> bool:
    """Say whether two numbers differ, which math-verify misses below its six decimals."""
    if not all(getattr(x, "is_number", False) and x.is_real for x in (expected, given)):
        return False
    with suppress(TypeError, OverflowError):
        return not math.isclose(expected, given, rel_tol=_RELATIVE_ERROR)
    return False


@lru_cache(maxsize=2**16)
def true_answer(truth: str) -> Answer:
    """Read a true answer that is marked in a solution, or stands alone. Prose gives nothing."""
    if (marked := marked_answer(truth)) is not None:
        return marked
    if re.fullmatch(NUMBER, truth := truth.strip()):
        return _read_number(truth)
    is_prose = len(truth) > _ANSWER_CHARACTERS or _WORD.search(_TEXT_COMMAND.sub("x", truth))
    return () if is_prose else _read_latex(truth)


def is_marked(text: str) -> bool:
    """Say whether a text sets its answer apart, in a box or after `####`."""
    return _last_mark(text) is not None


def marked_answer(text: str) -> Answer | None:
    """Read what the last box or `####` of a text holds, or return None if it has neither."""
    if (mark := _last_mark(text)) is None:
        return None
    if mark.re is _BOX:
        return _read("\\boxed{" + mark.string[mark.end() :][:_ANSWER_CHARACTERS], _IN_BOX)
    return _read_number(mark["number"]) if mark["number"] else _read_latex(mark["latex"])


def _last_mark(text: str) -> re.Match[str] | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    return max([*_BOX.finditer(text), *_HASHES.finditer(text)], key=re.Match.start, default=None)


def _is_left_to_compute(given: Answer, expected: Answer) -> bool:
    """Say whether a reply breaks off at `3 + 4`, which would else be paid as the number 7."""
    is_rational = bool(expected) and getattr(expected[0], "is_Number", False)
    return bool(is_rational and given and _ARITHMETIC.search(str(given[-1]).rpartition("=")[2]))


def _read_number(number: str) -> Answer:
    return _read(number.replace("$", ""), [ExprExtractionConfig()])


def _read_latex(latex: str) -> Answer:
    return _read(f"\\boxed{{{latex[:_ANSWER_CHARACTERS].strip('$. ')}}}", _IN_BOX)


def _read(text: str, targets: list[Any]) -> Answer:
    """Have math-verify read a text, after rewriting the plain forms that it would misread."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("-$", "-")
    text = _E_NOTATION.sub(lambda number: format(Decimal(number[0]), "f"), text)
    text = _MIXED_NUMBER.sub(lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}", text)
    return tuple(parse(text, targets, parsing_timeout=_SECONDS))
