"""The maths task: problems with a number or an expression for an answer, as in GSM8K and MATH."""

import itertools
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from lever_grpo.config.schema import Data
from lever_grpo.core.seeds import random_for, random_split
from lever_grpo.data.chat.conversations import ChatRow, chat_row, user_turn
from lever_grpo.data.prompt_columns import with_columns
from lever_grpo.data.records import Record
from lever_grpo.data.rows import Row
from lever_grpo.episodes.rewards.combined import InThought, strip_thinking
from lever_grpo.tasks.chat.spec import TaskSpec
from lever_grpo.tasks.grading import accepted_answers
from lever_grpo.tasks.math_answers import NUMBER, is_marked, is_right, true_answer

_QUESTION_COLUMNS = ("question", "problem", "prompt")
_ANSWER_COLUMNS = ("answer", "solution", "reward_model")  # verl's has a `ground_truth` inside
_BOXED = r"\\boxed\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*\}"
_BOXED_END = re.compile(_BOXED + r"[^\d\n]{0,20}[\s$\\\].]*$")
_RESULT_END = re.compile(
    rf"(?:####|answer is|answer:|=)[\s*:$]*(?:{NUMBER}|\$[^$\n]{{1,200}}\$)[^\d\n]{{0,20}}$", re.I
)
# GSM8K's <<48/2=24>>. The group takes a note that is never closed, so that it is scanned only once.
_CALCULATOR_NOTE = re.compile("<<.*?>>|(<<.*)")


def math_answer(
    completions: Sequence[Any], answer: Sequence[Any], in_thought: InThought = None
) -> list[float]:
    """Give 1 to each reply whose answer, outside any thinking, equals the true one, and else 0."""
    pairs = zip(strip_thinking(completions, in_thought), answer, strict=True)
    return [float(any(is_right(x, y) for y in accepted_answers(truth))) for x, truth in pairs]


def math_format(completions: Sequence[Any], in_thought: InThought = None) -> list[float]:
    """Give 1 to each reply that ends by stating its result, and else 0.

    The accepted forms are `#### 7`, a box, `the answer is 7` and `= 7`.
    """
    texts = strip_thinking(completions, in_thought)
    return [float(bool(_RESULT_END.search(text) or _BOXED_END.search(text))) for text in texts]


def parse_row(record: Record, data: Data, labelled: bool) -> ChatRow:
    """Build a chat row from a question and its answer, which may end a worked solution."""
    question = record.fields[record.column(data.input_column, _QUESTION_COLUMNS, "input")]
    if not isinstance(question, list) and not (isinstance(question, str) and question.strip()):
        raise ValueError("the question must be text, or a list of messages")
    prompt, joined, _ = with_columns(question, record, data.prompt_columns)
    prompt = prompt if isinstance(prompt, list) else user_turn(prompt)
    if not labelled:
        return chat_row(prompt, where=record.where)
    truth = record.fields[record.column(data.target_column, _ANSWER_COLUMNS, "target")]
    answer = _as_text(truth.get("ground_truth") if isinstance(truth, dict) else truth)
    columns = {**record.fields, "answer": answer}
    task = record.task(data.task_column)
    return chat_row(
        prompt, _solution(answer), columns=columns, joined=joined, task=task, where=record.where
    )


def _as_text(truth: Any) -> str:
    """Return a true answer as text, or raise ValueError if it is missing or is several answers."""
    if not isinstance(truth, str | int | float) or truth != truth:
        raise ValueError(f"the answer must be a number or text, and is {str(truth)[:40]!r}")
    return format(Decimal(str(truth)), "f") if isinstance(truth, float) else str(truth)


def _solution(answer: str) -> str:
    """Return the reply that SFT teaches, or raise ValueError if the answer can't be graded."""
    if re.fullmatch(NUMBER, answer.strip()):  # the usual case, which is slow to read by the million
        return f"#### {answer}"
    if not true_answer(answer):
        raise ValueError(
            "the answer must be a number, LaTeX, or a solution that ends in #### or a \\boxed{}"
        )
    if is_marked(answer):
        return _CALCULATOR_NOTE.sub(r"\1", answer)
    return f"\\boxed{{{answer.strip('$ ')}}}"


def _final_answer(row: Row) -> str:
    return str(true_answer(row.columns["answer"])[-1])


def make_sample_data(seed: int) -> dict[str, list[dict[str, Any]]]:
    """Generate splits of one-step problems with numbers under 20.

    No story occurs with the same numbers in two splits.
    """
    rng = random_for(seed, "math")
    stories = {
        "{who} has {a} {things} and gets {b} more. How many {things} does {who} have now?": "+",
        "{who} finds {a} {things}, then {b} more. How many {things} is that in all?": "+",
        "{who} has {a} {things} and gives away {b}. How many {things} are left?": "-",
        "{who} had {a} {things} but lost {b}. How many {things} does {who} have now?": "-",
    }
    rows = []
    for (story, sign), a, b in itertools.product(stories.items(), range(2, 20), range(1, 18)):
        result = a + b if sign == "+" else a - b
        if 0 < result < 20:
            who = rng.choice(["Ann", "Ben", "Eva", "Joe", "Mia", "Tom"])
            things = rng.choice(["apples", "books", "coins", "pens", "shells", "stamps"])
            question = story.format(who=who, things=things, a=a, b=b)
            solution = f"{a} {sign} {b} = {result}\n#### {result}"
            rows.append({"question": question, "answer": solution})
    return random_split(rows, {"train": 380, "val": 64, "test": 200}, seed)


SPEC = TaskSpec(
    headers=_QUESTION_COLUMNS,
    row=parse_row,
    sample_data=make_sample_data,
    rewards={"math_answer": math_answer, "math_format": math_format},
    details=lambda row, output: {"answer": _final_answer(row)},
    truth=_final_answer,
    own_columns=(*_QUESTION_COLUMNS, *_ANSWER_COLUMNS),
)
