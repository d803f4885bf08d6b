"""What a comparison says and writes, for run folders whose scores are planted."""

import re
import xml.etree.ElementTree as ET

import pytest

from lever_grpo.sweeps.comparison import figures
from tests.support.commands import refusal
from tests.support.planted_runs import EXAMPLES, write_arm
from tests.support.sweeps import compare, read

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    write_arm(folder, "a_base", [60, 60, 60])
    write_arm(folder, "better", [70, 70.5, 70])
    write_arm(folder, "fast", [60, 60, 60], halfway=1.0)
    write_arm(folder, "noisy", [57, 61, 65])
    write_arm(folder, "worse", [50, 50, 50.5])
    write_arm(folder, "x_collapsed", [60, 40, 60], warnings={1: ["collapse"]})
    write_arm(folder, "y_survivors", [70, None, 70, 70])
    write_arm(folder, "z_stopped", [None, None, None])
    return folder, compare(folder)


def test_each_arm_gets_one_of_four_answers(sweep):
    _, rows = sweep
    answers = [rows[arm]["reading"] for arm in ("a_base", "better", "fast", "noisy", "worse")]
    assert answers == ["baseline", "better", "the same", "unresolved", "worse"]
    assert float(rows["better"]["difference"]) == pytest.approx(10 + 0.5 / 3)
    assert re.fullmatch(r"\d+ more seeds.*", rows["noisy"]["needs"])
    assert re.fullmatch(r"\d+ more seeds", rows["x_collapsed"]["needs"])


def test_runs_that_stopped_or_collapsed_are_never_averaged_away(sweep):
    folder, rows = sweep
    page = (folder / "comparison.html").read_text()
    assert "5 runs stopped, crashed, collapsed or gamed the reward." in page
    assert "In x_collapsed, seed 1 collapsed." in page
    assert "In y_survivors, seed 1 was stopped for diverged." in page
    assert [rows[arm]["reading"] for arm in ("y_survivors", "z_stopped")] == ["unresolved"] * 2
    assert (rows["z_stopped"]["stopped"], rows["z_stopped"]["mean"]) == ("3", "")
    assert "3 (1 stopped)" in (folder / "comparison.tex").read_text()


def test_the_area_under_the_curve_tells_a_fast_learner_from_a_slow_one(sweep):
    _, rows = sweep
    # Both go from 40 to 60. Halfway, one is at 50 and the other is done.
    assert [float(rows[arm]["curve_area"]) for arm in ("a_base", "fast")] == pytest.approx([50, 55])
    assert float(rows["fast"]["curve_area_difference"]) == pytest.approx(5)
    # The planted seeds agree exactly, which on finitely many rows is no certainty.
    assert 0 < float(rows["fast"]["curve_area_difference_low"]) < 4.9


def test_every_value_is_exported_tidily_and_every_figure_in_two_formats(sweep):
    folder, _ = sweep
    seeds, curves = (read(folder / f"comparison_{name}.csv") for name in ("seeds", "curves"))
    assert [float(x["value"]) for x in seeds if x["arm"] == "noisy"] == [57, 61, 65]
    points = [x for x in curves if (x["arm"], x["seed"]) == ("noisy", "2")]
    validation = [x for x in points if x["curve"] == "validation accuracy"]
    assert [(x["step"], x["seconds"]) for x in validation] == [
        ("0", "0.0"),
        ("10", "20.0"),
        ("20", "40.0"),
    ]
    assert {"length", "entropy", "KL", "live groups"} < {x["curve"] for x in points}
    for stem in ("comparison", "comparison_validation", "comparison_training"):
        assert (folder / f"{stem}.pdf").read_bytes().startswith(b"%PDF")
        assert "z_stopped" in "".join(ET.parse(folder / f"{stem}.svg").getroot().itertext())
    assert "start 40.0" in (folder / "comparison.svg").read_text()


@pytest.mark.parametrize(("metric", "split"), [("reward", "test"), ("last", "test+val")])
def test_rows_that_chose_a_checkpoint_do_not_judge(tmp_path, metric, split):
    write_arm(tmp_path, "a", [60], f"checkpoint.metric={metric}", val_bonus=10)
    [row] = compare(tmp_path).values()
    assert (row["split"], float(row["mean"])) == (split, 60 if split == "test" else 65)
    compare(tmp_path, "--split", "val")
    assert ("also chose" in (tmp_path / "comparison.md").read_text()) == (metric == "reward")


@pytest.mark.parametrize(("score", "named"), [(99, "ceiling"), (1, "floor"), (40, "little to act")])
def test_a_lack_of_room_is_named(tmp_path, score, named):
    for arm in "ab":
        write_arm(tmp_path, arm, [score] * 2)
    compare(tmp_path)
    assert named in (tmp_path / "comparison.md").read_text()
    assert "Use " not in (tmp_path / "comparison.tex").read_text()  # a caption gives no advice


def test_a_winner_that_was_warned_of_divergence_is_named_in_the_papers_table(tmp_path):
    write_arm(tmp_path, "base", [60, 60, 60])
    write_arm(tmp_path, "bold", [70, 70, 70], warnings={2: ["diverged"]})
    assert compare(tmp_path)["bold"]["reading"] == "better"
    assert "Runs of bold showed divergence." in (tmp_path / "comparison.tex").read_text()
    assert "warned of divergence in bold," in (tmp_path / "comparison.html").read_text()


@pytest.mark.parametrize(("cap", "is_advised"), [(EXAMPLES, True), (EXAMPLES + 1, False)])
def test_advice_names_only_what_would_help(tmp_path, cap, is_advised):
    write_arm(tmp_path, "base", [60] * 3, f"data.max_test={cap}")
    write_arm(tmp_path, "near", [61] * 3, f"data.max_test={cap}")
    assert re.fullmatch(r"[\d,]+ more examples", compare(tmp_path)["near"]["needs"])
    page = (tmp_path / "comparison.md").read_text()
    assert ("data.max_test=null" in page) == is_advised
    assert ("Give data.test more rows" in page) != is_advised
    assert "sweep.max_seeds" not in page
    compare(tmp_path, "--at", "steps")
    page = (tmp_path / "comparison.md").read_text()
    assert "Raise data.max_val" in page
    assert not re.search("data.test|max_test=", page)


def test_the_margin_and_the_baseline_can_be_chosen_afterwards(tmp_path):
    write_arm(tmp_path, "a", [60] * 3)
    write_arm(tmp_path, "b", [64] * 3)
    assert compare(tmp_path, "--baseline", "b")["a"]["reading"] == "worse"
    assert compare(tmp_path, "--margin", "8")["b"]["reading"] == "the same"
    assert "not one of the finished arms: a; b" in refusal("compare", tmp_path, "--baseline", "c")


def test_an_arms_name_stays_text_in_every_file(tmp_path):
    names = ["=1+1", "<script>", r"[$a_b$ & 5% \input{x}]"]
    for number, name in enumerate(names):
        write_arm(tmp_path / str(number), name, [60], folder_name="run")
    assert [*compare(tmp_path)] == ["'=1+1", *names[1:]]
    assert "<script>" not in (tmp_path / "comparison.html").read_text()
    assert names[2] in "".join(ET.parse(tmp_path / "comparison.svg").getroot().itertext())
    latex = (tmp_path / "comparison.tex").read_text()
    assert r"{[}\$a\_b\$ \& 5\% \textbackslash{}input\{x\}]" in latex


def test_legends_of_long_names_stay_within_their_figures(tmp_path, monkeypatch):
    def measure(figure):
        figure.draw_without_rendering()
        legends = [legend for part in (figure, *figure.subfigs) for legend in part.legends]
        widths.extend(legend.get_window_extent().width / figure.bbox.width for legend in legends)
        return save(figure)

    widths, save = [], figures._files
    monkeypatch.setattr(figures, "_files", measure)
    for letter in "ABCD":
        write_arm(tmp_path, letter + "W" * 17, [90])
    compare(tmp_path)
    assert len(widths) == 3
    assert max(widths) < 1


def test_an_interval_within_the_margin_that_is_not_yet_the_same_is_explained(tmp_path):
    for arm in ("base", "twin"):
        write_arm(tmp_path, arm, [60] * 3)
    margin = 300 / EXAMPLES  # three examples
    twin = compare(tmp_path, "--margin", str(margin))["twin"]
    assert (twin["reading"], float(twin["difference_high"]) < margin) == ("unresolved", True)
    assert "too rare to have shown up" in (tmp_path / "comparison.md").read_text()


def test_arms_can_be_renamed_and_ordered(tmp_path):
    for arm in "abc":
        write_arm(tmp_path, arm, [60])
    assert [*compare(tmp_path, "--rename", "b", "Ours", "--order", "c", "Ours")] == [
        "a",
        "c",
        "Ours",
    ]
    assert [*compare(tmp_path, "--baseline", "b", "--order", "c")] == ["b", "c", "a"]
    assert "d is not one of the arms: a; b; c" in refusal("compare", tmp_path, "--order", "d")
    assert "same name" in refusal("compare", tmp_path, "--rename", "a", "b")


@pytest.mark.parametrize(
    "names",
    [
        ["advantage=zscore grpo.lr=5e-05", "advantage=rank grpo.lr=0.0005"],
        ["kl=none", "kl=fixed kl.beta=0.5"],
        ["method=grpo", "method=dapo"],
    ],
)
def test_a_label_shows_all_that_differs_and_nothing_that_its_option_sets(tmp_path, names):
    for number, name in enumerate(names):
        write_arm(tmp_path, None, [60], "experiment=custom", *name.split(), folder_name=str(number))
    assert [*compare(tmp_path)] == names


def test_the_page_links_to_each_runs_report(tmp_path):
    write_arm(tmp_path, "a #1", [60])
    (tmp_path / "a #1,seed=0" / "report.html").touch()
    compare(tmp_path)
    assert 'href="./a%20%231%2Cseed%3D0/report.html"' in (tmp_path / "comparison.html").read_text()
