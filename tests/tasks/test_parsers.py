"""Whatever a file or a model says, our parsers give a result or a message."""

import contextlib
import copy
import csv
import json
import math
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lever_grpo import UserError
from lever_grpo.data.records import BadRows
from lever_grpo.data.tables.cells import parse_cell
from lever_grpo.data.tables.sources import read_table
from lever_grpo.episodes.rewards.combined import block
from lever_grpo.episodes.rewards.judge import parse_grade
from lever_grpo.selector.data.group_file import GroupFile
from lever_grpo.tasks.fairness_hallucination import bbq, halueval
from lever_grpo.tasks.math import math_answer
from lever_grpo.tasks.negative_points.answers import Notation
from lever_grpo.tasks.video_qa.rewards import menu_accuracy
from tests.support.loaders import IMAGE, ROWS, load, rows_for, write_media

VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 10**400, 1e299, math.nan, "", "a", "\0", "~a", IMAGE]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "counts", "size"]), inner)
    ),
    max_leaves=5,
)
GROUPS = {
    "0": {"id_list": [[1, 2, 0], [3, 2, 0]], "score_list": [0.9, 0.1]},
    "1": {
        "candidate_pool_ids": [4, 5, 6],
        "pointer_candidates": [{"pointer": [1, 2], "pointer_global": [5, 6], "vqa_acc_score": 1}],
    },
}


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=10).map("".join)


def damaged(data, value):
    """Return a copy of `value` with one part, at any depth, replaced by a random value."""
    if not isinstance(value, dict | list) or not data.draw(st.integers(0, 5)):
        return data.draw(VALUES)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value = copy.copy(value)
    value[key] = damaged(data, value[key])
    return value


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("parsers"))


def read_groups(folder, document):
    (path := folder / "groups.json").write_text(json.dumps(document))
    settings = SimpleNamespace(
        rollouts=path, skip_bad_rows=False, rescale_scores=False, encoding=None
    )
    return GroupFile(settings).groups(bank_size=8, shots=2)


CELLS = texts("a", "é", " ", ",", ";", "|", '"', "\n", "text", "label").map(
    lambda text: f"a{text}a"
)


@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8-sig", "utf-16", "cp1252"]),
)
def test_what_a_csv_writer_wrote_is_read_back(folder, rows, delimiter, encoding):
    with (folder / "a.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *rows])
    records = read_table(str(folder / "a.csv"), "train", ["text", "label"], BadRows(False))
    assert [tuple(record.fields.values()) for record in records] == rows


def test_a_tsv_that_can_be_read_in_two_ways_gets_a_warning(folder, capsys):
    (folder / "a.tsv").write_text('text\n"a\nb"\n')
    assert len(load("custom", folder / "a.tsv", folder)) == 2
    assert "each line is read as a row" in capsys.readouterr().err


@pytest.mark.parametrize("loader", ROWS)
@given(data=st.data())
def test_a_damaged_row_is_read_or_named(folder, loader, data):
    (folder / "a.json").write_text(json.dumps([damaged(data, rows_for(loader)[0])]))
    try:
        outcome = len(load(loader, folder / "a.json", folder))
    except UserError as error:
        outcome = str(error)
    assert outcome == 1 or "a.json, row 1: " in outcome


@given(data=st.data())
def test_a_damaged_group_file_is_sound_or_refused(folder, data):
    with contextlib.suppress(UserError):
        for group in read_groups(folder, damaged(data, GROUPS)):
            for selection in group.selections:
                assert set(selection.picks) <= set(group.pool) - {group.query}
                assert all(abs(value) < 3e38 for value in selection.evidence.values())


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"00": GROUPS["0"]}, "a second entry for query 0"),
        ({"0": GROUPS["0"] | {"score_list": [1e39, 0]}}, "must be a finite number"),
    ],
)
def test_a_repeated_query_and_a_score_past_float32_are_refused(folder, entry, expected):
    with pytest.raises(UserError, match=expected):
        read_groups(folder, GROUPS | entry)


@given(
    texts(
        *("1", "9" * 5000, "²", " ", "\n", ",", "/0", "-", "#### ", "\\boxed{", "{", "}", "(", ")"),
        *('"bbox":', "[0,0,1,1]", "NaN", "<answer>", "</answer>", "</think>", "A", "evidence:"),
    )
)
@example("{\ud800")
def test_any_answer_gets_a_score_in_range(text):
    assert math_answer([text], ["1"])[0] in (0, 1)
    assert 0 <= menu_accuracy([text], ["(1)"])[0] <= 1
    assert -0.5 <= halueval.score(text, "A is 1.", "1", "2") <= 1.2
    assert bbq.parse_choice(text, ["a", "b", "c"]) in (None, 0, 1, 2)
    marks = Notation("unit").read(text, SimpleNamespace(seen_size=None))
    assert marks is None or all(0 <= edge <= 1 for edge in marks.box)
    assert isinstance(parse_cell(text), str | list | dict)


def test_a_typographic_minus_counts():
    assert math_answer(["It is \N{MINUS SIGN}4."] * 2, ["-4", "4"]) == [1, 0]


def test_a_long_run_of_openings_is_passed_over_once(folder):
    """A parser that started again from each opening would take many minutes."""
    assert block("answer", "<answer>" * 100_000) is None
    with pytest.raises(ValueError, match="no JSON score"):
        parse_grade('{"' * 400_000, 0, 1)
    (folder / "a.json").write_text(
        json.dumps([{"question": "a", "answer": "<<" * 400_000 + "\n#### 1"}])
    )
    assert load("math", folder / "a.json", folder)[0][1].endswith("<<\n#### 1")
