"""Other trainers' rows give their whole prompt."""

import json

import pytest

from lever_grpo import UserError
from lever_grpo.data.chat.conversations import chat_row
from lever_grpo.tasks.custom import SPEC
from tests.support.commands import composed
from tests.support.loaders import CLIP, IMAGE, write_media

DATA = composed("experiment=custom").data


def turns(*pairs, keys=("role", "content")):
    """Make messages of texts such as "user: Hi"."""
    return [dict(zip(keys, pair.split(": ", 1), strict=True)) for pair in pairs]


def sharegpt(*pairs):
    return turns(*pairs, keys=("from", "value"))


ALPACA = {"instruction": "Put this into French.", "input": "A cat.", "output": "Un chat."}
CALL = {"name": "look", "arguments": {"town": 1}}
CALLING = {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}
WITH_CALL = [*turns("user: Wet?"), CALLING | {"content": ""}, *turns("tool: wet")]
NULL_CONTENT = {"prompt": [WITH_CALL[0], CALLING | {"content": None}, WITH_CALL[2]]}
VIDEO_ENTRY = {"prompt": "What moves?", "videos": [{"video": CLIP, "fps": 1}]}


@pytest.fixture
def read(tmp_path):
    def read(fields, **settings):
        (tmp_path / "a.jsonl").write_text(f"{json.dumps(fields)}\n" * 2)
        return SPEC.read(str(tmp_path / "a.jsonl"), "train", DATA.model_copy(update=settings))[0]

    return read


@pytest.mark.parametrize(
    ("fields", "prompt", "reply"),
    [
        (ALPACA, "Put this into French.\nA cat.", "Un chat."),
        (ALPACA | {"input": "", "text": "All. Un chat."}, "Put this into French.", "Un chat."),
        ({"Instruction": "Add 1 to 2.", "Output": "3"}, "Add 1 to 2.", "3"),
        (
            ALPACA | {"system": "Be brief."},
            turns("system: Be brief.", "user: Put this into French.\nA cat."),
            "Un chat.",
        ),
        (
            {"system": "Be brief.", "conversations": sharegpt("human: Hi", "gpt: Hello")},
            turns("system: Be brief.", "user: Hi"),
            "Hello",
        ),
        (
            {"query": "And 3?", "response": "Odd", "history": [["And 2?", "Even"]]},
            turns("user: And 2?", "assistant: Even", "user: And 3?"),
            "Odd",
        ),
        ({"conversation": [{"human": "Hi", "assistant": "Hello"}]}, turns("user: Hi"), "Hello"),
    ],
)
def test_a_row_gives_its_whole_prompt_and_its_reply(read, capsys, fields, prompt, reply):
    row = read(fields)
    assert (row.prompt, row.completion, row.columns["answer"]) == (prompt, reply, reply)
    assert not capsys.readouterr().err


def test_verls_ground_truth_is_the_answer_unless_there_is_one(read):
    fields = {"prompt": turns("user: 3 + 4?"), "reward_model": {"ground_truth": "7"}}
    assert read(fields).columns == {"reward_model": {"ground_truth": "7"}, "answer": "7"}
    assert read(fields | {"answer": "seven"}).columns["answer"] == "seven"


def test_roles_are_matched_without_case_or_spaces(read):
    row = read({"messages": turns("System: a", " user : b", "ASSISTANT: c")})
    assert (row.prompt, row.completion) == (turns("system: a", "user: b"), "c")
    assert chat_row(turns("User: a")).prompt == turns("user: a")


def test_a_past_tool_call_needs_no_content(read):
    assert read(NULL_CONTENT).prompt == WITH_CALL
    spelled = sharegpt("human: Wet?", f"function_call: {json.dumps(CALL)}", "observation: wet")
    assert read({"conversations": spelled}).prompt == WITH_CALL


def test_a_media_entry_may_be_an_object(read, tmp_path):
    write_media(tmp_path)
    assert read(VIDEO_ENTRY).media[0].source == tmp_path / CLIP
    assert read({"prompt": "a", "images": [{"image": IMAGE}]}).media[0].path == tmp_path / IMAGE
    frames = {"video": [IMAGE] * 2, "fps": 4}
    assert read({"prompt": "a", "videos": [frames]}).media[0].list_fps == 4


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt": "a", "videos": [{"clip": "a.mp4"}]}, "found \"{'clip': 'a.mp4'}\""),
        ({"prompt": "a", "videos": [{"video": CLIP, "video_end": 2}]}, "Cut the clip itself"),
        ({"prompt": [{"role": "user", "content": None}]}, "needs a role and a content"),
        ({"conversations": sharegpt("function_call: look")}, "must be JSON with a name"),
        ({"query": "a", "history": ["b"]}, "history must list"),
        ({"instruction": "", "input": None}, "the prompt must be text"),
    ],
)
def test_a_bad_row_gets_its_cause(read, fields, expected):
    with pytest.raises(UserError, match=f"row 1 .*{expected}"):
        read(fields)
