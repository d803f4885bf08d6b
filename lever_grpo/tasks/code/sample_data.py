"""Generated problems whose solution is one line of Python. Their wording is model-written."""

import itertools
from typing import Any

from lever_grpo.core.seeds import random_split

# For each kind of argument: its name, some values, and each task with the line that solves it.
_TASKS: list[tuple[str, list[Any], dict[str, str]]] = [
    (
        "x",
        [0, 1, 6, 17, 60, -4, 2520],
        {
            "x plus {n}": "x + {n}",
            "x minus {n}": "x - {n}",
            "{n} minus x": "{n} - x",
            "x times {n}": "x * {n}",
            "x to the power of {n}": "x ** {n}",
            "the remainder of x divided by {n}": "x % {n}",
            "the larger of x and {n}": "max(x, {n})",
            "the smaller of x and {n}": "min(x, {n})",
            "True if x is greater than {n}, and False otherwise": "x > {n}",
        },
    ),
    (
        "s",
        ["", "ab", "the quick brown fox jumps over the lazy dog and runs far away"],
        {
            "the string s repeated {n} times": "s * {n}",
            "the first {n} characters of the string s": "s[:{n}]",
            "the last {n} characters of the string s": "s[-{n}:]",
            "the length of the string s plus {n}": "len(s) + {n}",
        },
    ),
    (
        "xs",
        [[3], [5, 2, 9], [*range(40, 0, -1)]],
        {
            "the sum of the list xs times {n}": "sum(xs) * {n}",
            "the largest number in the list xs plus {n}": "max(xs) + {n}",
            "True if {n} is in the list xs, and False otherwise": "{n} in xs",
        },
    ),
]


def make_sample_data(seed: int) -> dict[str, list[dict[str, Any]]]:
    """Generate splits of problems. No task occurs with the same number in two of them."""
    rows = []
    for argument, values, tasks in _TASKS:
        for (task, line), n in itertools.product(tasks.items(), range(2, 32)):
            line = line.format(n=n)
            results = [eval(line, {argument: value}) for value in values]
            checks = (f"assert f({x!r}) == {y!r}" for x, y in zip(values, results, strict=True))
            prompt = f"Write a Python function f({argument}) that returns {task.format(n=n)}."
            solution = f"def f({argument}):\n    return {line}"
            rows.append({"prompt": prompt, "test": "\n".join(checks), "solution": solution})
    return random_split(rows, {"train": 316, "val": 64, "test": 100}, seed)
