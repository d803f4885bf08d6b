"""All that a row holds reaches the model, or is named before training."""

import contextlib
import io
import json

import pandas as pd
import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st

from lever_grpo import UserError
from lever_grpo.config.objects import providing
from lever_grpo.recipes import language
from tests.support import models
from tests.support.commands import composed
from tests.support.loaders import labelled_rows

MARK = st.text("qxzjv", min_size=6, max_size=6)
REPLY = {"role": "assistant", "content": "Yes."}


@pytest.fixture(scope="module")
def load(chat_model):
    """A function that builds the task of these rows, with the first as a training row."""
    base = composed("experiment=custom", f"model.name={chat_model}")
    held_out = {name: [{"prompt": name, "answer": "no", "story": ""}] for name in ("val", "test")}

    def load(rows, template=None, with_sft=False, **settings):
        sources = {name: f"fit:{name}" for name in ("train", *held_out)}
        sft = base.sft.model_copy(update={"max_steps": int(with_sft)})
        data = base.data.model_copy(update=sources | settings)
        chat = base.chat.model_copy(update={"template": template})
        with providing({"train": rows, **held_out}):
            config = base.model_copy(update={"data": data, "chat": chat, "sft": sft})
            return language.load_task(config, torch.device("cpu"))[1]

    return load


def user(text):
    return {"role": "user", "content": text}


def prompt(task):
    return task.renderer.decode(task.train[0].tokens)


def learnt(task):
    [target] = task.stored_groups()[0].rollouts
    return task.renderer.decode(target.at_chosen(target.actions))


@pytest.mark.parametrize(
    ("row", "text", "answer"),
    [
        ({"context": "Ann did.", "answer": "Ann"}, "Context: Ann did.\n\nWho?", "Ann"),
        ({"choices": ["Ann", "Ben"], "answer": 1}, "Who?\nA. Ann\nB. Ben", "B"),
        (
            {"choices": {"label": ["1", "2"], "text": ["Ann", "Ben"]}, "answerKey": "2"},
            "Who?\n1. Ann\n2. Ben",
            "2",
        ),
    ],
    ids=["SQuAD", "MMLU", "ARC"],
)
def test_a_passage_and_options_join_the_question(load, row, text, answer):
    task = load([{"question": "Who?", **row}])
    assert prompt(task) == f"<|begin|><|header|>user\n{text}<|eot|><|header|>assistant\n"
    assert task.train[0].row.columns["answer"] == answer


def test_a_selectors_row_gets_its_passage(tmp_path):
    (tmp_path / "a.csv").write_text("question,passage,label\nWho?,Ann did.,Ann\nTotal,,\n")
    [row] = labelled_rows(tmp_path / "a.csv")
    assert row.input == "Passage: Ann did.\n\nWho?"


def test_an_alpaca_row_goes_through_the_template(load):
    task = load([{"instruction": "Say it.", "input": "", "output": "It."}])
    assert prompt(task) == "<|begin|><|header|>user\nSay it.<|eot|><|header|>assistant\n"


def test_any_other_column_is_named_once_and_reaches_the_rewards(load, capsys):
    task = load([{"prompt": f"Q{i}", "answer": "a", "source": f"web {i}"} for i in range(3)])
    assert capsys.readouterr().err.count("Nothing is seen to use the column source") == 1
    assert all("source" in example.row.columns for example in task.train)


def test_identical_prompts_with_other_truths_stop_the_run_until_a_setting_decides(load):
    rows = [
        {"prompt": "How many?", "story": f"I have {i} red apples.", "answer": i} for i in (1, 2)
    ]
    with pytest.raises(UserError, match=r"row 1.* same prompt .*data.prompt_columns=\[story\]"):
        load(rows)
    assert len(load(rows, on_omission="warn").train) == 2
    assert "red apples.\n\nHow many?" in prompt(load(rows, prompt_columns=["story"]))


def test_a_medium_that_is_not_shown_stops_the_run(load):
    with pytest.raises(UserError, match=r"row 1.*the column photo holds a medium"):
        load([{"prompt": "What is it?", "photo": "cat.jpg", "answer": "a cat"}])


def test_a_message_that_the_template_drops_stops_the_run(load, tmp_path):
    known = "{% for m in messages if m.role in ('user', 'assistant') %}"
    template = tmp_path / "two_roles.jinja"
    template.write_text(models.CHAT_TEMPLATE.replace("{% for m in messages %}", known))
    rows = [{"prompt": [{"role": "developer", "content": "Be brief."}, user("Q")], "answer": "a"}]
    with pytest.raises(UserError, match=r"row 1.*leaves out its message of the role"):
        load(rows, str(template))


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_sft_learns_only_the_replies_that_are_marked(load, mark):
    wrong = {"role": "assistant", "content": "No."} | mark
    rows = [{"messages": [user("Q"), wrong, user("Again."), REPLY], "answer": "a"}]
    assert learnt(load(rows, with_sft=True)) == "Yes.<|eot|>"


def test_sft_learns_a_thought_that_has_a_field_of_its_own(load):
    rows = [{"messages": [user("Q"), REPLY | {"reasoning_content": "Hm."}]}]
    assert learnt(load(rows, with_sft=True)) == "<think>Hm.</think>Yes.<|eot|>"


def test_a_data_frame_from_parquet_gives_the_rows_that_a_list_gives(load, tmp_path):
    rows = [{"prompt": [user("Q")], "answer": ["a", "b"]}]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    [example] = load(pd.read_parquet(tmp_path / "a.parquet")).train
    assert (example.tokens, example.row.columns) == (
        load(rows).train[0].tokens,
        {"answer": ["a", "b"]},
    )


@st.composite
def marked_rows(draw):
    """Draw a row in one of the formats, with further columns, and another word in every text."""
    marks = iter(draw(st.lists(MARK, min_size=20, max_size=20, unique=True)))

    def message(role):
        forms = [lambda x: x, lambda x: [{"type": "text", "text": x}]]
        forms += [lambda x: [{"type": "text", "value": x}]]
        return {"role": role, "content": draw(st.sampled_from(forms))(next(marks))}

    roles = ["system"] * draw(st.booleans()) + ["user", "assistant"] * draw(st.integers(1, 2))
    formats = [
        lambda: {"prompt": next(marks), "completion": next(marks)},
        lambda: {"question": next(marks), "completion": next(marks)},
        lambda: {"instruction": next(marks), "input": next(marks), "output": next(marks)},
        lambda: {"query": next(marks), "response": next(marks), "history": [[next(marks)] * 2]},
        lambda: {"messages": list(map(message, roles))},
        lambda: {"conversations": [{"from": role, "value": next(marks)} for role in roles]},
    ]
    row = draw(st.sampled_from(formats))()
    names = st.sampled_from(["context", "options", "system", "text", "hint"]) | MARK
    for name in draw(st.sets(names, max_size=3)):
        shapes = [lambda x: x, lambda x: [x, next(marks)], lambda x: {"inner": x}]
        row.setdefault(name, draw(st.sampled_from(shapes))(next(marks)))
    return row


@given(row=marked_rows())
def test_no_text_of_a_row_vanishes_unnamed(load, row):
    said = io.StringIO()
    with contextlib.redirect_stderr(said):
        try:
            task = load([row], with_sft=True)
        except UserError:  # a refusal hides nothing
            reject()
    [group] = task.stored_groups()
    shown = task.renderer.decode(group.example.tokens + group.rollouts[0].actions)
    named = said.getvalue().partition("Nothing is seen to use")[2].partition("\n")[0]
    for column, cell in row.items():
        marks = [word for word in json.dumps(cell).split('"') if word and set(word) <= set("qxzjv")]
        assert all(mark in shown for mark in marks) or column in named, (column, shown)
