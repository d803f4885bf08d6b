import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lever_grpo.runs.report.charts import Axis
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
    for phrase in ("similarity", "after RCE", "KL from the reference", "better than at the start"):
        assert phrase in page.text
    assert page.tags.count("polyline") > 10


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
