import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lever_grpo.runs.report.charts import Axis, trade_off_chart
from tests.support import vision

SCRIPT = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed((path / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_finished_run_has_a_verdict_a_table_curves_and_examples(finished):
    page, scores = Page(finished.path), finished.summary["eval"]
    gain = 100 * (scores["grpo"]["accuracy"] - scores["pretrain"]["accuracy"])
    assert re.search(rf"GRPO.{{5,30}}: test accuracy changed by \+{gain:.1f} points", page.text)
    for phrase in ("similarity", "after RCE", "KL from the reference", "better than after RCE"):
        assert phrase in page.text
    for phrase in ("Advantages", "Policy loss", "weights of the selector. Frozen: the encoder"):
        assert phrase in page.text
    assert page.tags.count("polyline") > 10


@pytest.mark.slow
def test_a_task_that_stays_at_zero_is_named_in_the_verdict(train, chat_task, tmp_path):
    (tmp_path / "own.py").write_text(
        "def only_a(completion_ids, kind):\n"
        "    return [float(x[0] % 4 == 0 and y == 'a') for x, y in zip(completion_ids, kind)]\n"
    )
    mixed = [*chat_task, "data.task_column=kind", "data.max_test=24", "sampling.max_new_tokens=1"]
    mixed += ["lora.r=0", "grpo.group_size=8", "checkpoint.metric=last"]
    run = train(*mixed, f"reward.functions=[{tmp_path}/own.py:only_a]", "grpo.max_steps=16")
    text = Page(run.path).text
    assert "GRPO helped, but shows no gain on b: test accuracy" in text
    assert "Why there is no gain on b: dead_groups" in text
    assert re.search(r"On a, GRPO changed test accuracy by \+.*more than noise", text)
    for phrase in ("Task b, 12 examples", "Entropy, by task", "Length, by task", "It trains"):
        assert phrase in text
    last = run.steps()[-1]
    assert last["entropy"] == pytest.approx((last["task/a/entropy"] + last["task/b/entropy"]) / 2)


def test_each_checkpoint_is_a_labelled_point_of_a_trade_off():
    validations = [{"step": 0, "x": 0.5, "y": 9}, {"step": 5}, {"step": 10, "x": 0.7, "y": -2}]
    chart = trade_off_chart("x", "y", validations)
    assert (chart.lines["y"], chart.labels) == ([(0.5, 9), (0.7, -2)], ["step 0", "step 10"])
    assert trade_off_chart("x", "z", validations) is None


def test_model_output_is_text_and_pictures_are_inside_the_page(train, chat_task, qwen_vl, tmp_path):
    rows = [
        {"prompt": SCRIPT, "image": vision.write_image(tmp_path / f"{i}.png", i)} for i in range(9)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lever_grpo.tasks.chat.task.ChatTask._text", lambda *_: f"said {SCRIPT}")
        run = train(*chat_task, f"model.name={qwen_vl}", f"data.train={tmp_path}/rows.json")
    page = Page(run.path)
    assert f"said {SCRIPT}" in page.text
    assert "script" not in page.tags
    assert {link[:10] for link in page.links} == {"data:image"}


@pytest.mark.parametrize("mistake", ["data.train=missing.csv", "checkpoint.metric=<b>"])
def test_a_failed_run_says_why(train, text_task, tmp_path, mistake):
    key, value = mistake.split("=")
    with pytest.raises(SystemExit):
        train(*text_task, f"{key}='{value}'", folder=tmp_path)
    assert re.search(f"The run failed: .*{value}", Page(tmp_path).text)


@given(st.lists(st.floats(-1e12, 1e12).map(lambda value: round(value, 30)), min_size=1, max_size=4))
def test_an_axis_holds_its_values_in_a_few_ticks(values):
    ticks = Axis.around(values).ticks
    slack = 1e-6 * (ticks[-1] - ticks[0])
    assert 2 <= len(ticks) <= 7
    assert ticks[0] - slack <= min(values) <= max(values) <= ticks[-1] + slack
