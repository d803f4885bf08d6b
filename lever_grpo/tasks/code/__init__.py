"""The code task: a reply is paid if its program passes the row's tests in the sandbox."""

import asyncio
from collections.abc import Sequence
from typing import Any

from lever_grpo.config.schema import Data
from lever_grpo.data.chat.conversations import ChatRow, chat_row, user_turn
from lever_grpo.data.records import Record, column_key
from lever_grpo.data.tables.cells import parse_cell
from lever_grpo.tasks.chat.spec import TaskSpec
from lever_grpo.tasks.code import grading
from lever_grpo.tasks.code.problems import Problem
from lever_grpo.tasks.code.sample_data import make_sample_data

_PROMPT_COLUMNS = ("prompt", "text", "question", "problem", "description")
_SOLUTION_COLUMNS = ("canonical_solution", "code", "solution")


def parse_row(record: Record, data: Data, labelled: bool) -> ChatRow:
    """Build a chat row from a problem, with its tests and any solution."""
    column = record.column(data.input_column, _PROMPT_COLUMNS, "input")
    prompt = record.fields[column]
    columns = {column_key(name): x for name, x in record.fields.items() if name != column}
    problem = Problem.of(columns) if labelled else Problem()
    solution = record.fields.get(record.column(data.target_column, _SOLUTION_COLUMNS, "", False))
    if isinstance(prompt, str):
        if not prompt.strip():
            raise ValueError("the problem is empty")
        if isinstance(solution, str) and solution.strip():
            solution = grading.program_in(solution, prompt, problem)
        prompt = user_turn(_request(prompt, columns))
    target = f"```python\n{solution.strip()}\n```" if isinstance(solution, str) else None
    task = record.task(data.task_column if labelled else None)
    return chat_row(prompt, target, columns=columns, task=task, where=record.where)


def _request(problem: str, columns: dict[str, Any]) -> str:
    """Word a problem for a chat model, with whatever else it needs to know its function's name."""
    if f"def {columns.get('entry_point')}(" in problem and "```" not in problem:
        return f"Complete this function.\n```python\n{problem.strip()}\n```"
    if isinstance(assertions := parse_cell(columns.get("test_list")), list) and assertions:
        return f"{problem}\nIt has to pass tests such as: {assertions[0]}"
    if isinstance(start := columns.get("starter_code"), str) and start.strip():
        return f"{problem}\nStart from this:\n```python\n{start.strip()}\n```"
    return problem


async def code_tests(completions: Sequence[Any], **columns: Any) -> list[float]:
    """Run `grading.code_tests` in a thread, so that other groups go on sampling meanwhile."""
    return await asyncio.to_thread(grading.code_tests, completions, **columns)


SPEC = TaskSpec(
    headers=_PROMPT_COLUMNS,
    row=parse_row,
    sample_data=make_sample_data,
    rewards={"code_tests": code_tests},
)
