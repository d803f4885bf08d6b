import pytest

from lever_grpo.data.records import Record
from lever_grpo.tasks.math import SPEC, math_answer, math_format
from tests.support.commands import composed

DATA = composed("experiment=math").data


@pytest.mark.parametrize(
    ("text", "truth", "right", "stated"),
    [
        ("3 + 4 = 7", "7", 1, 1),
        ("She has 7 apples.", "7", 1, 0),
        ("7 apples, not 8", "7", 0, 0),
        ("#### 1,200\nCheck: 5", "1200", 1, 0),
        ("So \\boxed{0.50}.", "1/2", 1, 1),
        ("The answer is -$3.", "-3", 1, 1),
        ("It is 10-3", "-3", 0, 0),
        ("maybe 8</think>Answer: 7", "7", 1, 1),
        ("<think>it is = 7", "7", 0, 0),
        ("\\[\n\\boxed{\\$1{,}000}\n\\]", "1000", 1, 1),
        ("\\boxed{\\frac{1}{2}}", "2", 0, 1),
        ("\\boxed{\\frac{1}{2} \\text{ cups}}", "0.5", 1, 1),
        ("\\boxed{3\\sqrt{2}}", "3", 0, 1),
        ("#### 1. First we add the two numbers\nThe answer is 7", "7", 1, 1),
        ("1/0", "7", 0, 0),
        ("", "7", 0, 0),
    ],
)
def test_the_answer_and_its_format(text, truth, right, stated):
    assert math_answer([text], [f"1 + 1 = <<2>>2\n#### {truth}"]) == [right]
    assert math_format([[{"role": "assistant", "content": text}]]) == [stated]


@pytest.mark.parametrize(
    ("reply", "truth", "wrong"),
    [
        ("It is 3 1/4 cups.", "13/4", "31/4"),
        (r"\boxed{137 \frac{1}{2}}", "137.5", "1371/2"),
        (r"\boxed{6 2/3}", "20/3", "62/3"),
        (r"The answer is $\frac{3}{7}$.", "3/7", "7"),
        (r"It costs $52{,}000$.", "52000", "0"),
        (r"\boxed{x = 6}", "6", "-6"),
        (r"\boxed{12\text{ cm}^2}", "12", "144"),
        (r"\boxed{9, 4}", r"\{4, 9\}", "49"),
        (r"\boxed{(2, \infty)}", r"(2,\infty)", r"[2,\infty)"),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", "x^2 + 1"),
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}", "1/2"),
        (r"\boxed{3}, or rather \boxed{7!}", "5040", "3"),
        ("#### 1. Add them\n5 + 6 = 11\n\\boxed{11}", "11", "1"),
        ("#### 30 is how many are left after 4 days", "30", "4"),
    ],
)
def test_answers_are_compared_as_mathematics(reply, truth, wrong):
    assert math_answer([reply, reply], [truth, wrong]) == [1, 0]


def test_a_sum_that_is_left_to_compute_is_no_answer():
    assert math_answer(["She has 3 + 4", "$3+4$", "$3 + 4 = 7$"], ["7"] * 3) == [0, 0, 1]


@pytest.mark.slow
def test_an_answer_that_would_take_for_ever_is_wrong():
    assert math_answer([r"\boxed{9^{9^{9^{9}}}}", "$" + "{" * 5000 + "$"], ["7", "7"]) == [0, 0]


def test_a_row_of_verls_with_latex_for_an_answer():
    prompt = [{"role": "system", "content": "Box it."}, {"role": "user", "content": "Q?"}]
    fields = {"prompt": prompt, "reward_model": {"ground_truth": r"\frac{\pi}{2}"}}
    row = SPEC.row(Record("r", fields), DATA, True)
    assert (row.prompt, row.completion) == (prompt, r"\boxed{\frac{\pi}{2}}")
    assert math_answer([row.completion], [row.columns["answer"]]) == [1]


def test_a_thought_that_the_template_opened_must_be_closed():
    assert math_answer(["so = 7", "so</think>7"], ["7", "7"], in_thought=[True, True]) == [0, 1]


def test_a_gsm8k_row():
    row = SPEC.row(
        Record("r", {"question": "Q?", "answer": "48/2 = <<48/2=24>>24\n#### 24"}), DATA, True
    )
    assert (row.prompt, row.completion) == (
        [{"role": "user", "content": "Q?"}],
        "48/2 = 24\n#### 24",
    )
    with pytest.raises(ValueError, match="must be a number, LaTeX, or a solution"):
        SPEC.row(Record("r", {"question": "Q?", "answer": "about 3 or 4"}), DATA, True)


def test_the_sample_datas_own_solutions_earn_the_whole_reward():
    splits = SPEC.sample_rows(DATA)
    rows = [row for split in splits.values() for row in split]
    solutions = [row.completion for row in rows]
    assert (len(splits["test"]), len({row.key for row in rows})) == (200, len(rows))
    assert set(
        math_answer(solutions, [row.columns["answer"] for row in rows]) + math_format(solutions)
    ) == {1}
