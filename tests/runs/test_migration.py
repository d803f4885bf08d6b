"""A run of version 0.1 gets the rows that it had. That version computed these fingerprints."""

import json

import pytest

from lever_grpo.runs.migration.records import migrated
from lever_grpo.runs.migration.rows import read_splits
from lever_grpo.runs.settings_file import config_to_dict
from lever_grpo.tasks import custom, math
from tests.support.commands import composed


def asked(i):
    return {"role": "user", "content": f"Question {i}?"}


def replied(i):
    return {"role": "assistant", "content": f"Reply {i}."}


PLAIN = [{"prompt": f"Question {i}?", "answer": str(i)} for i in range(30)]
CALL = {"type": "function", "function": {"name": "look", "arguments": {}}}
SKIPPED = [
    {"prompt": [asked(1), replied(1) | {"content": None, "tool_calls": [CALL]}, asked(2)]},
    {"prompt": [asked(3)], "completion": [replied(3), asked(4), replied(4)]},
]
DATA = {
    "repeats": {"a.jsonl": PLAIN * 3},
    "folder": {"train.jsonl": PLAIN[:20], "test.jsonl": PLAIN[20:], "val/a.jsonl": SKIPPED},
    "alpaca": {
        "a.jsonl": [{"instruction": "Go.", "input": f"{i}", "output": "x"} for i in range(30)]
    },
    "dialogues": {
        "a.jsonl": [{"messages": [asked(i), replied(i), asked(0), replied(0)]} for i in range(30)]
    },
    "skipped": {"a.jsonl": [*PLAIN, *SKIPPED]},
    "math": {"a.jsonl": [*PLAIN, {"prompt": "Which?", "answer": "x^2"}]},
}
FINGERPRINTS = {
    "repeats": "52d292c0fa14dae4",
    "folder": "08d5ff74348f4acb",
    "alpaca": "cdba01cb8f0cb2a5",
    "dialogues": "7ad618d6b6fcfdb1",
    "skipped": "08d5ff74348f4acb",
    "math": "16854cffdd20226a",
}


def write(folder, case):
    for name, rows in DATA[case].items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("case", DATA)
def test_a_run_of_the_first_release_gets_its_rows_and_a_new_run_does_not(case, tmp_path):
    write(tmp_path, case)
    kind, spec = ("math", math.SPEC) if case == "math" else ("custom", custom.SPEC)
    settings = [f"experiment={kind}", f"data.train={tmp_path}", "data.prompt_columns=[]"]
    settings += ["data.skip_bad_rows=true", "data.max_val=4", "data.max_test=4"]
    old = read_splits(composed(*settings, "migrated_from='0.1'"), spec.read_splits)
    new = read_splits(composed(*settings), spec.read_splits)
    assert old.fingerprint == FINGERPRINTS[case] != new.fingerprint


def test_any_run_that_lacks_a_setting_keeps_the_behaviour_from_before_it():
    stored = config_to_dict(composed())
    assert migrated(stored) == stored
    del stored["grpo"]["kl_bias_correction"]
    assert migrated(stored)["grpo"]["kl_bias_correction"] is False
    assert migrated(stored)["migrated_from"] is None
