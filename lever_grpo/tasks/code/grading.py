"""The reward for code: whether it passes its row's tests in the sandbox."""

import ast
import os
import re
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, get_args

from lever_grpo.data.chat.conversations import text_of
from lever_grpo.episodes.rewards.combined import InThought, full_texts
from lever_grpo.errors import UserError
from lever_grpo.sandbox import Limit, Result, run_python
from lever_grpo.tasks.code.problems import TEST_COLUMNS, Problem

OUTCOMES = ("passed", "failed", "error", "early_exit", *(f"{x}_limit" for x in get_args(Limit)))
_FENCE = re.compile(r"^[ \t]*```(\w*)[^\n]*\n(.*?)(?:^[ \t]*```|\Z)", re.M | re.S)


def code_tests(
    completions: Sequence[Any],
    prompts: Sequence[Any] | None = None,
    in_thought: InThought = None,
    log_metric: Callable[[str, float], None] = lambda name, value: None,
    log_extra: Callable[[str, list[str]], None] = lambda name, values: None,
    seconds: float = 10.0,
    **columns: Any,
) -> list[float]:
    """Give 1 to each reply whose code passes all of its row's tests in the sandbox, and else 0.

    The tests are in `test` with an `entry_point`, in `test_list`, or in `inputs` and `outputs`.
    `seconds` is the time for the tests, or for each input.
    """
    given = {name: columns[name] for name in TEST_COLUMNS if name in columns}
    cells = {name: [x] * len(completions) if isinstance(x, str) else x for name, x in given.items()}
    jobs = []
    for i, text in enumerate(full_texts(completions, in_thought)):
        try:
            problem = Problem.of({name: values[i] for name, values in cells.items()})
        except ValueError as error:
            raise UserError(f"code_tests can't grade a row: {error}.") from None
        reply = text.rpartition("</think>")[2].partition("<think>")[0]
        jobs.append((program_in(reply, prompts[i] if prompts else "", problem), problem))
    distinct = {job: _runners().submit(_outcome, *job, seconds) for job in dict.fromkeys(jobs)}
    outcomes = [distinct[job].result() for job in jobs]
    for outcome in OUTCOMES[1:]:
        log_metric(f"code/{outcome}", outcomes.count(outcome) / len(outcomes))
    log_extra("code", outcomes)
    return [float(outcome == "passed") for outcome in outcomes]


def program_in(reply: str, prompt: Any, problem: Problem) -> str:
    """Return the program that a reply gives: its last block of code that defines something.

    Where the prompt has the start of the function, that goes first, with its imports and helpers.
    """
    blocks = _blocks(reply) or [reply]
    defining = [x for x in blocks if re.search(r"^(def|class) |\b(input|stdin)\b", x, re.M)]
    code = (defining or blocks)[-1]
    asked = prompt if isinstance(prompt, str) else text_of(prompt[-1])
    opening = (_blocks(asked) or [asked])[-1]
    if not problem.entry_point or f"def {problem.entry_point}(" not in opening:
        return code
    return next((x for x in (opening + code, f"{opening}\n{code}") if _parses(x)), code)


def _blocks(text: str) -> list[str]:
    """Return a text's fenced blocks of Python. The last one may have been cut off."""
    found = _FENCE.findall(text)
    return [code for language, code in found if language.lower() in ("", "py", "python", "python3")]


def _parses(code: str) -> bool:
    try:
        return bool(ast.parse(code))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _outcome(program: str, problem: Problem, seconds: float) -> str:
    """Run a program on a problem, and return which of `OUTCOMES` it had."""
    if problem.tests:
        token = secrets.token_hex(16)
        parts = token, program.replace("\0", " "), problem.tests, problem.entry_point
        result = run_python(_harness(), "\0".join(parts), seconds)
        return _fault(result) or ("passed" if result.stdout.endswith(token) else "early_exit")
    for given, wanted in problem.cases:
        result = run_python(program, given, seconds, output_bytes=2**20 + 4 * len(wanted))
        if result.status or _words(result.stdout) != _words(wanted):
            return _fault(result) or "failed"
    return "passed"


def _fault(result: Result) -> str | None:
    if result.limit:
        return f"{result.limit}_limit"
    if result.status:
        return "failed" if "\nAssertionError" in result.stderr else "error"
    return None


def _words(output: str) -> list[list[str]]:
    return [line.split() for line in output.strip().splitlines()]


@cache
def _harness() -> str:
    return Path(__file__).with_name("harness.py").read_text()


@cache
def _runners() -> ThreadPoolExecutor:
    """Return threads for one program on each core, so that none waits out its time for another."""
    return ThreadPoolExecutor(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    )
