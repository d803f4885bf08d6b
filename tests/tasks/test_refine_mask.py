"""The mask-refinement task, with a segmenter that fills its box up to the first negative point."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from lever_grpo.data.records import Record
from lever_grpo.tasks.negative_points import masks
from lever_grpo.tasks.negative_points.segmenter import Sam2
from lever_grpo.tasks.refine_mask import make_spec
from tests.support.commands import command, composed, read_lines
from tests.support.vision import noise

TRUTH = np.zeros((40, 80), dtype=bool)
TRUTH[8:32, 16:48] = True  # so the loosened box is x from 8 to 56, and y from 2 to 38


@pytest.fixture(autouse=True)
def segmented(monkeypatch):
    """The pictures that the segmenter has been given. Its mask spills only to the right."""

    def mask(_, picture, marks):
        pictures.append(picture)
        right = min([marks.box[2], *(x - 0.05 for x, _ in marks.negatives)])
        mask = np.zeros_like(TRUTH)
        mask[8:32, 16 : round(80 * right)] = True
        return mask

    pictures = []
    monkeypatch.setattr(Sam2, "mask", mask)
    return pictures


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    Image.fromarray(TRUTH).save(folder / "mask.png")
    for number in range(8):
        noise(number, (80, 40)).save(folder / f"{number}.png")
    return folder


@pytest.fixture
def spec():
    return make_spec(composed("experiment=refine_mask"), torch.device("cpu"))


@pytest.fixture
def read(spec, folder):
    def read(labelled=True, **fields):
        fields = {"image": "0.png", "phrase": "it", "mask": "mask.png"} | fields
        record = Record("", {k: v for k, v in fields.items() if v}, file=folder / "rows.json")
        return spec.row(record, composed("experiment=refine_mask").data, labelled)

    return read


def terms(spec, row, answer):
    return {name: reward([answer], [row])[0] for name, reward in spec.rewards.items()}


def test_the_box_is_the_rows_own_or_the_true_one_loosened(read):
    assert read().media[0].marks.box == pytest.approx((0.1, 0.05, 0.7, 0.95))
    assert read(box="[-3, 4, 40, 44]").media[0].marks.box == (0, 0.1, 0.5, 1)
    assert read(box=[0, 4, 40, 44]).key != read().key
    assert read(labelled=False, mask=None, box=[0, 4, 40, 44]).media[0].marks.box == (
        0,
        0.1,
        0.5,
        1,
    )
    with pytest.raises(ValueError, match="it has no box, and"):
        read(labelled=False, mask=None)


@pytest.mark.parametrize(
    "box", [[0.1, 0.1, 0.9, 0.9], [40, 4, 8, 30], [1, 2, 3], "left", [90, 0, 99, 9]]
)
def test_a_box_that_is_not_one_in_pixels_is_a_bad_row(read, box):
    with pytest.raises(ValueError, match=r"the box must be \[x1, y1, x2, y2\] in pixels"):
        read(box=box)


def test_the_policy_sees_the_first_mask_and_the_segmenter_never_does(spec, read, segmented):
    [picture] = (row := read()).media
    assert picture.stand_in().size == (80, 40)
    assert segmented == []
    is_changed = (np.array(picture.load()) != np.array(picture.original.load())).any(-1)
    assert is_changed[10:30, 18:54].all()
    assert not is_changed[:, 60:].any()
    terms(spec, row, "<answer>[[0.65, 0.5]]</answer>")
    assert set(segmented) == {picture.original}


@pytest.mark.parametrize(
    ("answer", "gain", "negatives", "valid"),
    [
        ("<answer>[[0.65, 0.5]]</answer>", 0.2, 1, 1),
        ("<answer>[[0.45, 0.5]]</answer>", -0.3, -0.5, 1),
        ("<answer>[]</answer>", 0, 0, 1),
        ("<answer>[[65, 50]]</answer>", 0, 0, 0),
        ('<answer>{"x": 1}</answer>', 0, 0, 0),
        ("[[0.65, 0.5]]", 0, 0, 0),
    ],
)
def test_the_reward_is_the_gain_over_the_first_mask(spec, read, answer, gain, negatives, valid):
    expected = {"gain": gain, "negatives": negatives, "valid": valid}
    assert terms(spec, read(), answer) == pytest.approx(expected)


def test_the_target_and_the_fixed_points_help_and_a_random_point_is_in_the_mask(spec, read):
    row = read()
    assert terms(spec, row, spec.target(row))["gain"] > 0.15
    assert terms(spec, row, spec.baselines["fixed_points"]([row])(row))["gain"] > 0.1
    assert sum(spec.details(row, spec.baselines["random_points"]([row])(row))["negatives"]) == 2


@pytest.mark.slow
def test_a_run_learns_the_point_and_predicts_a_mask(train, folder, smol_vlm):
    rows = [{"image": f"{number}.png", "phrase": "it", "mask": "mask.png"} for number in range(8)]
    (file := folder / "rows.json").write_text(json.dumps(rows))
    settings = f"""experiment=refine_mask model.name={smol_vlm} data.train={file} media.size=null
        lora.r=0 sft.max_steps=50 sft.prompts_per_step=2 sft.lr=0.02 grpo.max_steps=1"""
    transformers.Sam2Config().save_pretrained(folder / "sam")  # from which its memory is counted
    run = train(*settings.split(), f"segmenter.name={folder}/sam", "logger=wandb")
    assert run.curve("logged/negatives/in_confusion")[0] > 0.5
    group = read_lines(run.path / "completions.jsonl")[0]
    assert (masks.decode(group["truth"]) == TRUTH).all()
    assert group["samples"][0]["drawing"]["marks"]["negative_points"]
    page = (run.path / "report.html").read_text()
    assert "Validation negatives/in_confusion" in page
    assert '<img class="small"' in page
    for name in ("train/completions", "test/grpo/samples"):
        [table] = run.path.glob(f"wandb/offline-run-*/files/media/table/{name}*.json")
        assert "picture" in json.loads(table.read_text())["columns"]
    assert run.summary["eval"]["start"]["terms/gain"] == 0
    assert run.summary["eval"]["grpo"]["terms/gain"] > 0.15
    command("predict", f"run={run.path}", f"input={file}", f"output={folder}/out.jsonl")
    mask = np.array(Image.open(read_lines(folder / "out.jsonl")[0]["mask"]))
    assert (mask != TRUTH).mean() < 0.02
