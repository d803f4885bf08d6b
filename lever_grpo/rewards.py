"""The built-in rewards for text, as functions that can be called as TRL calls one.

Each takes `completions` and ignores the keywords that it has no use for. Those that need the true
answers take them as `answer`, or else as `solution`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lever_grpo.config.functions import accepted_arguments, signature_of
from lever_grpo.errors import UserError
from lever_grpo.tasks import custom, math
from lever_grpo.tasks.code.grading import code_tests
from lever_grpo.tasks.video_qa import rewards as video_qa

__all__ = [
    "answer_format",
    "code_tests",
    "exact_match",
    "math_answer",
    "math_format",
    "menu_accuracy",
    "think_format",
    "word_overlap",
]


def _with_any_keywords(function: Callable[..., Any]) -> Callable[..., list[float | None]]:
    signature, name = signature_of(function), function.__name__

    def reward(completions: Sequence[Any], **columns: Any) -> list[float | None]:
        if "solution" in columns:
            columns.setdefault("answer", columns["solution"])
        if "answer" in signature.parameters and "answer" not in columns:
            raise UserError(f"{name} needs the rows to have a column named answer or solution.")
        return list(function(completions, **accepted_arguments(signature, columns)))

    reward.__name__ = reward.__qualname__ = name  # so that it can be pickled and imported
    reward.__doc__ = function.__doc__
    return reward


exact_match = _with_any_keywords(custom.exact_match)
word_overlap = _with_any_keywords(custom.word_overlap)
math_answer = _with_any_keywords(math.math_answer)
math_format = _with_any_keywords(math.math_format)
menu_accuracy = _with_any_keywords(video_qa.menu_accuracy)
think_format = _with_any_keywords(video_qa.think_format)
answer_format = _with_any_keywords(video_qa.answer_format)
