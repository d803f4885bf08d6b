import io
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

from lever_grpo.core.rollouts import Prediction
from lever_grpo.errors import UserError
from lever_grpo.tasks.negative_points import make_spec, masks
from lever_grpo.tasks.negative_points.answers import Marks, Notation
from lever_grpo.tasks.negative_points.scoring import TERMS, Scorer
from lever_grpo.tasks.negative_points.targets import target
from tests.support.commands import command, composed, read_lines
from tests.support.vision import noise

UNIT = Notation("unit")
POLYGON = [2, 1, 8, 1, 8, 6, 2, 6]


def rectangle(left, top, right, bottom):
    mask = np.zeros((10, 20), dtype=bool)
    mask[top:bottom, left:right] = True
    return mask


TRUTH = rectangle(2, 1, 8, 6)  # 30 pixels


class SpillingSegmenter:
    """A segmenter whose mask spills far to the right, or to `right_edge` given a negative."""

    def __init__(self, right_edge=12):
        self.right_edge = right_edge

    def mask(self, picture, marks):
        return rectangle(2, 1, self.right_edge if marks.negatives else 18, 6)


@pytest.fixture(scope="module")
def config():
    return composed("experiment=negative_points")


@pytest.fixture(scope="module")
def spec(config):
    return make_spec(config, torch.device("cpu"))


@pytest.fixture(scope="module")
def read(tmp_path_factory, spec, config):
    folder = tmp_path_factory.mktemp("scenes")
    noise(0, (20, 10)).save(folder / "a.png")
    Image.fromarray(TRUTH).save(folder / "bits.png")
    Image.fromarray(TRUTH.astype(np.uint8)).save(folder / "ones.png")
    Image.fromarray(TRUTH).convert("RGB").save(folder / "rgb.png")
    Image.fromarray(TRUTH.T).save(folder / "tall.png")
    np.save(folder / "a.npy", TRUTH)
    (folder / "masks").mkdir()
    Image.fromarray(TRUTH).save(folder / "masks" / "7.png")

    def read(**fields):
        (folder / "rows.json").write_text(json.dumps([{"image": "a.png", "text": "it", **fields}]))
        return spec.read(str(folder / "rows.json"), "train", config.data)[0]

    return read


@pytest.fixture(scope="module")
def row(read):
    return read(mask="bits.png")


def answer(negatives=(), box=(0.1, 0.1, 0.4, 0.6)):
    values = {"bbox": box, "points": [[0.2, 0.3]], "negative_points": negatives}
    return f"<answer>{json.dumps(values)}</answer>"


def reward(row, text, config, segmenter=None):
    assessment = Scorer(segmenter or SpillingSegmenter(), UNIT).assess(row, text)
    pairs = zip(config.reward.functions, config.reward.weights, strict=True)
    return sum(weight * TERMS[name](assessment) for name, weight in pairs)


def test_the_worked_reward(row, config):
    four = [[0.5, 0.3], [0.8, 0.3], [0.2, 0.2], [1, 1]]  # two confused, one in the object
    assert reward(row, answer(four), config) == pytest.approx(0.745)
    assert reward(row, answer([*four, four[0], four[0]]), config) == pytest.approx(0.745)
    assert reward(row, answer(), config) == pytest.approx(30 / 80 + 0.1)


def test_a_hit_on_the_wrong_object_pays_less_than_a_little_of_the_right_one(row, config):
    def paid(mask, negatives):
        segmenter = SimpleNamespace(mask=lambda *_: mask)
        return reward(row, answer(negatives), config, segmenter)

    wrong_object, a_little = rectangle(10, 1, 18, 6), rectangle(7, 1, 14, 6)
    assert paid(wrong_object, [[0.7, 0.3]]) == pytest.approx(0.1)
    assert paid(a_little, []) == pytest.approx(0.1 + 5 / 60)


@pytest.mark.parametrize(
    "text",
    [
        *("", "<answer>no</answer>", answer()[8:], "<answer>[1]</answer>", "<answer>{}</answer>"),
        *(
            answer(box=box)
            for box in (
                [0, 0, 2, 1],
                [0, 0, float("nan"), 1],
                [0.5, 0, 0.5, 1],
                [0, 0, 1],
                [0, 0, True, 1],
            )
        ),
        *(
            answer(points)
            for points in (
                [[-1, 0]],
                [0.1, 0.2],
                "",
                [[i / 1000, 0] for i in range(1000)],
                [[10**400, 0]],
            )
        ),
        f"<answer>{'[' * 100_000}</answer>",
    ],
    ids=range(16),
)
def test_invalid_output_scores_0(row, config, text):
    assert reward(row, text, config) == 0


VALUES = st.recursive(
    st.none() | st.floats() | st.floats(0, 1) | st.integers() | st.text(max_size=2),
    lambda x: st.lists(x, max_size=4),
)


@given(box=VALUES | st.just([0, 0, 1, 1]), negatives=VALUES)
def test_whatever_is_written_gets_a_score(row, config, box, negatives):
    assert -0.3 <= reward(row, answer(negatives, box), config) <= 1.4


def test_pixels_are_those_of_the_image_that_the_model_saw(row):
    pixels, seen = Notation("pixels"), replace(row, seen_size=(200, 50))
    text = (
        '<answer>{"bbox": [20, 5, 80, 30], "points": [[100, 50]], "negative_points": []}</answer>'
    )
    assert pixels.read(text, seen) == Marks((0.1, 0.1, 0.4, 0.6), ((0.5, 1),))
    assert pixels.write(pixels.read(text, seen), seen) == text
    assert pixels.read(text.replace("30]", "51]"), seen) is None


def test_giou_is_the_mean_and_ciou_the_ratio_of_totals_and_invalid_is_empty(row, spec):
    scorer = Scorer(SpillingSegmenter(), UNIT)
    details = [scorer.details(row, text) for text in (answer([[0.5, 0.3]]), "nothing")]
    metrics = spec.metrics([Prediction(0, "main", [], {}, fields) for fields in details])
    assert metrics == pytest.approx(
        {
            "gIoU": 0.3,
            "cIoU": 30 / 80,
            "gIoU_without_negatives": 30 / 80 / 2,
            "cIoU_without_negatives": 30 / 110,
            "negatives/per_answer": 0.5,
            "negatives/in_confusion": 1,
            "negatives/in_object": 0,
        }
    )


@pytest.mark.parametrize(("right_edge", "negatives"), [(12, 1), (20, 0)])
def test_an_sft_target_keeps_only_negatives_that_raise_the_iou(row, right_edge, negatives):
    marks = UNIT.read(target(Scorer(SpillingSegmenter(right_edge), UNIT), row), row)
    assert marks.box == (0.1, 0.1, 0.4, 0.6)
    assert [(int(20 * x) in (4, 5), y) for x, y in marks.points] == [(True, 0.35)]
    assert [0.4 < x < 0.9 for x, _ in marks.negatives] == [True] * negatives


@pytest.mark.parametrize(
    "fields",
    [
        *({"mask": name} for name in ("ones.png", "rgb.png", "a.npy")),
        {"mask": [POLYGON]},
        {"mask": [np.reshape(POLYGON, (-1, 2)).tolist()]},
        {"mask": TRUTH.tolist()},
        {"mask": masks.encode(TRUTH)},
        {"mask": {"size": [10, 20], "counts": [21, *[5] * 11, 124]}},
        {"id": 7},
    ],
)
def test_every_form_of_mask_reads_the_same(read, fields):
    assert (masks.decode(read(**fields).columns["mask"]) == TRUTH).all()


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("tall.png", "the mask is 10 x 20, and the image is 20 x 10"),
        (masks.encode(TRUTH.T), "the mask is 10 x 20"),
        ({"size": [10, 20], "counts": [5, 10**9]}, "don't add up"),
        ({"size": [10, 20], "counts": "11"}, "don't add up"),
        ([[0, 0, 1e9, 5, 5, 5]], "no list of polygons"),
        (rectangle(0, 0, 0, 0).tolist(), "the mask is empty"),
        ("gone.png", "there is no file"),
    ],
)
def test_a_bad_mask_is_named(read, mask, expected):
    with pytest.raises(UserError, match=f"rows.json, row 1: .*{expected}"):
        read(mask=mask)


def test_coco_gives_the_classes_that_occur_once(tmp_path, spec, config):
    for name in ("annotations", "val2017"):
        (tmp_path / name).mkdir()
    noise(0, (20, 10)).save(tmp_path / "val2017" / "a.jpg")
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [
            {"id": i, "name": name} for i, name in enumerate(["cat", "dog", "ant", "owl"])
        ],
        "annotations": [
            {"image_id": 1, "category_id": i, "segmentation": [POLYGON], "iscrowd": i == 2}
            for i in (0, 1, 1, 2, 3)
        ],
    }
    (file := tmp_path / "annotations" / "instances_val2017.json").write_text(json.dumps(document))
    cat, owl = spec.read(str(file), "train", config.data)
    assert (cat.columns["phrase"], owl.columns["phrase"]) == ("cat", "owl")
    assert cat.family == owl.family != ""
    document["images"][0] |= {"width": 40, "height": 20}
    file.write_text(json.dumps(document))
    with pytest.raises(UserError, match="the mask is 40 x 20, and the image is 20 x 10"):
        spec.read(str(file), "train", config.data)


def test_reason_seg_drops_flags_and_leaves_ignored_pixels_out(tmp_path, spec, config):
    noise(0, (20, 10)).save(tmp_path / "x.jpg")
    corners = {"target": (2, 8), "Ignore this": (8, 12), "flag": (0, 20)}
    shapes = [
        {"label": k, "points": [[a, 1], [b, 1], [b, 6], [a, 6]]} for k, (a, b) in corners.items()
    ]
    (tmp_path / "x.json").write_bytes(
        json.dumps({"text": ["café", "b"], "shapes": shapes}, ensure_ascii=False).encode("cp1252")
    )
    [row] = spec.read(str(tmp_path), "train", config.data)
    assessment = Scorer(SpillingSegmenter(), UNIT).assess(row, answer([[0.5, 0.3]]))
    assert (row.columns["phrase"], assessment.iou, assessment.overlap_without_negatives) == (
        "café",
        1,
        (30, 60),
    )


def test_seg_zeros_parquet_embeds_the_image_and_the_mask(tmp_path, spec, config):
    noise(0, (20, 10)).save(image := io.BytesIO(), "png")
    fields = {
        "id": "1",
        "problem": "it",
        "image": {"bytes": image.getvalue(), "path": None},
        "mask": TRUTH.tolist(),
    }
    parquet.write_table(pyarrow.Table.from_pylist([fields]), tmp_path / "a.parquet")
    [row] = spec.read(str(tmp_path), "train", config.data)
    assert (row.media[0].load().size, row.columns["mask"]) == ((20, 10), masks.encode(TRUTH))


@pytest.mark.downloads
def test_with_the_real_sam2_a_run_trains_and_predict_writes_masks(train, qwen_vl, spec, tmp_path):
    scene = spec.sample_data(0)["test"][0]
    files = [f"data.{name}={tmp_path}/{name}.json" for name in ("train", "val", "test")]
    for name in ("train", "val", "test"):
        (tmp_path / f"{name}.json").write_text(json.dumps([scene | {"phrase": name}]))
    model = (
        f"model.name={qwen_vl}",
        "media.size=56",
        "segmenter.size=256",
        "segmenter.coordinates=pixels",
        "lora.r=0",
    )
    steps = (
        "sft.max_steps=90",
        "sft.lr=5e-3",
        "sft.prompts_per_step=1",
        "grpo.max_steps=1",
        "grpo.lr=1e-6",
    )
    run = train("experiment=negative_points", *model, *files, *steps)
    scores = run.summary["eval"]
    assert (scores["start"]["reward"], scores["grpo"]["terms/valid"]) == (0, 1)
    assert scores["grpo"]["gIoU"] > 0.7
    command(
        "predict", f"run={run.path}", f"input={tmp_path}/test.json", f"output={tmp_path}/o.jsonl"
    )
    [line] = read_lines(tmp_path / "o.jsonl")
    mask, truth = (np.asarray(Image.open(fields["mask"])) for fields in (line, scene))
    assert (mask & truth).sum() / (mask | truth).sum() == pytest.approx(scores["grpo"]["gIoU"])
    assert line["bbox"] == pytest.approx([256 * edge for edge in masks.bounding_box(truth)], abs=3)
    assert Image.open(line["picture"]).getpixel(tuple(map(int, line["points"][0]))) == (0, 230, 90)
