"""What a run writes of a row leads back to it."""

import json

import pytest

from tests.support import planted
from tests.support.commands import command, read_lines

pytestmark = pytest.mark.slow


@pytest.fixture
def rows(tmp_path):
    rows = [
        {"id": f"q{i}", "meta": {"level": i}, "prompt": [{"role": "user", "content": text}]}
        | {"answer": label}
        for i, (text, label) in enumerate(planted.labelled_rows()[:40])
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def test_completions_and_predictions_name_their_row(train, chat_task, rows, tmp_path, server):
    answer = json.dumps({"reason": "It is short.", "score": 1})
    server.interfere = lambda _: (200, json.dumps({"choices": [{"message": {"content": answer}}]}))
    file = tmp_path / "rows.jsonl"
    judge = ["reward.functions=[judge]", "judge.name=j", f"judge.base_url={server.url}"]
    run = train(*chat_task, f"data.train={file}", *judge, "grpo.max_steps=1")
    by_id = {row["id"]: (number, row) for number, row in enumerate(rows, 1)}
    groups = read_lines(run.path / "completions.jsonl")
    assert len(groups) == 4
    for group in groups:
        number, row = by_id[group["id"]]
        assert group["row"] == f"{file}, row {number} (line {number})"
        assert (group["prompt"], group["truth"]) == (row["prompt"][0]["content"], row["answer"])
        assert group["samples"][0]["logged"] == {"judge_reason": "It is short."}
    details = read_lines(run.path / "predictions" / "grpo.test.jsonl")[0]["details"]
    assert by_id[details["id"]][1]["prompt"][0]["content"] == details["input"]
    assert details["judge_reason"] == "It is short."
    assert "judge_reason: It is short." in (run.path / "report.html").read_text()

    command("predict", f"run={run.path}", f"input={file}", f"output={tmp_path}/out.jsonl")
    predicted = read_lines(tmp_path / "out.jsonl")
    assert [(x["id"], x["meta"]) for x in predicted] == [(x["id"], x["meta"]) for x in rows]


def test_a_selectors_predictions_keep_their_rows_fields(finished, tmp_path):
    file = planted.write_csv(tmp_path / "new.csv", [("get biga", "007")], ("text", "id"))
    command("predict", f"run={finished.path}", f"input={file}", f"output={tmp_path}/out.jsonl")
    [line] = read_lines(tmp_path / "out.jsonl")
    assert (line["id"], line["input"]) == ("007", "get biga")
