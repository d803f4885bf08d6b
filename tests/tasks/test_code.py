"""The reward for code, on model-written rows shaped like HumanEval's, MBPP's and APPS's."""

import json
import sys

import pytest

from lever_grpo import UserError
from lever_grpo.data.records import Record
from lever_grpo.rewards import code_tests
from lever_grpo.tasks import code
from tests.support.commands import data_settings
from tests.support.episodes import Player, call, save_with_real_template

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux")

HUMANEVAL = {
    "prompt": 'import math\n\n\ndef root(x):\n    """Return the whole root of x."""\n',
    "canonical_solution": "    return math.isqrt(x)\n",
    "test": "METADATA = {}\n\ndef check(candidate):\n    assert [candidate(17)] == [4]\n",
    "entry_point": "root",
}
MBPP = {
    "text": "Write a function to double a number.",
    "code": "def double(x):\r\n\treturn 2 * x",
    "test_list": ["assert double(two) == 4", "assert double(0) == 0"],
    "test_setup_code": "two = 2",
}
SUM = "print(sum(map(int, input().split())))"
CASES = {"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10 \n\n"]}
RIGHT = "def root(x):\n    return int(x ** 0.5)\n"


def outcome(reply, row, **options):
    logged = {}
    columns = {name: [value] for name, value in row.items()}
    prompts = columns.pop("prompt", None)
    [reward] = code_tests([reply], prompts, log_extra=logged.__setitem__, **columns, **options)
    assert reward == (logged["code"] == ["passed"])
    return logged["code"][0]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("    return math.isqrt(x)\n", "passed"),
        (
            "Here:\n```python\ndef root(x):\n    return math.isqrt(x)\n```\n```\nroot(4)\n```",
            "passed",
        ),
        (f"<think>```python\ndef root(x): 0\n```</think>```py\n{RIGHT}", "passed"),
        (f"{RIGHT}if __name__ == '__main__':\n    input()", "passed"),
        ("    return x\n", "failed"),
        ("    return x +\n", "error"),
        ("    return y\n", "error"),
        ("def root(x):\n    exit(0)", "early_exit"),
        ("import os\nprint('passed')\nos._exit(0)", "early_exit"),
        ("import sys\nprint(sys.stdin.read()[:32], end='')\nsys.exit()", "early_exit"),
        ("def check(candidate): pass", "failed"),
        ("class Any:\n    __eq__ = lambda *_: True\nroot = lambda x: Any()", "failed"),
        ("import time\ntime.sleep(5)", "time_limit"),
        (f"{RIGHT}print('a' * 1_100_000)", "output_limit"),
    ],
)
def test_only_tests_that_ran_to_their_end_and_passed_are_paid(reply, expected):
    assert outcome(reply, HUMANEVAL, seconds=1 if expected == "time_limit" else 10) == expected


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (MBPP, MBPP["code"], "def double(x): return 4"),
        (CASES, SUM, "print(3)"),
        ({"input_output": json.dumps(CASES)}, SUM, f"{SUM}; exit(1)"),
        ({"tests": [{"input": "1 2", "output": "3"}]}, SUM, "print('passed')"),
        (
            {"input_output": {"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]}},
            "class Solution:\n    def add(self, a, b): return a + b",
            "def add(a, b): return a",
        ),
        ({"test": "def test_one():\n    assert root(4) == 2"}, RIGHT, "root = abs"),
        (
            {
                "test": "import unittest\nclass T(unittest.TestCase):\n"
                "    def test(self): self.assertEqual(root(4), 2)"
            },
            RIGHT,
            "root = abs",
        ),
    ],
)
def test_each_form_of_tests(row, right, wrong):
    assert outcome(right, row) == "passed"
    assert outcome(wrong, row) in ("failed", "error")


def test_one_problems_tests_may_be_given_as_text():
    tests = {name: HUMANEVAL[name] for name in ("test", "entry_point")}
    assert code_tests([RIGHT, "root = abs"], **tests) == [1, 0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": 1}, "it has no tests"),
        ({"test": HUMANEVAL["test"]}, "no entry_point"),
        ({"test": "assert ("}, "not Python"),
        ({"inputs": ["1"], "outputs": []}, "as many outputs as inputs"),
    ],
)
def test_a_row_whose_tests_could_not_fail_or_run_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        outcome(RIGHT, row)


def test_every_rows_own_solution_passes_and_anothers_does_not():
    generated = code.SPEC.sample_data(0)["val"][:12]
    rows = [
        code.parse_row(Record("", x), data_settings(), True) for x in (HUMANEVAL, MBPP, *generated)
    ]
    assert MBPP["test_list"][0] in rows[1].input
    for row, other in zip(rows, rows[-1:] + rows, strict=False):
        columns = {**row.columns, "prompt": row.prompt}
        assert outcome(row.completion, columns) == "passed"
        assert outcome(other.completion, columns) != "passed"


def test_the_python_tool_answers_with_a_programs_output(tmp_path):
    model = save_with_real_template(tmp_path, "qwen2_5")
    player = Player(model, "environment.tools=[lever_grpo.sandbox:python]")
    episode = player.episode(
        call("python", code="print(6 * 7)"), call("python", code="1 / 0"), "42"
    )
    assert episode.messages[1]["content"] == "42"
    assert episode.messages[3]["content"].endswith("ZeroDivisionError: division by zero")


@pytest.mark.slow
def test_a_run_counts_how_its_programs_failed(train, chat_model):
    sizes = ("data.max_val=4", "data.max_test=4", "grpo.max_steps=1", "sampling.max_new_tokens=8")
    [step] = train("experiment=code", f"model.name={chat_model}", *sizes).steps()
    assert (step["reward/mean"], step["logged/code/error"]) == (0, 1)
