"""Masks and shapes are read as the tools that made them show them."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from lever_grpo.tasks.negative_points import make_spec, masks
from tests.support.commands import composed
from tests.support.vision import noise

CONFIG = composed("experiment=negative_points")
SQUARE = [4, 4, 14, 4, 14, 14, 4, 14]


@pytest.fixture
def read(tmp_path):
    noise(0, (40, 20)).save(tmp_path / "a.png")

    def read(document):
        (tmp_path / "rows.json").write_text(json.dumps(document))
        spec = make_spec(CONFIG, torch.device("cpu"))
        return spec.read(str(tmp_path / "rows.json"), "train", CONFIG.data)

    return read


def area(row, column="mask"):
    return masks.decode(row.columns[column]).sum()


@pytest.mark.parametrize("mode", ["L", "P"])
def test_void_beside_a_class_is_no_part_of_the_object(read, tmp_path, mode):
    labels = np.zeros((20, 40), np.uint8)
    labels[2:8, 2:8] = 255
    labels[3:7, 3:7] = 15
    Image.fromarray(labels).convert(mode).save(tmp_path / "mask.png")
    [row] = read([{"image": "a.png", "text": "it", "mask": "mask.png"}])
    assert (area(row), area(row, "ignored")) == (16, 20)


@pytest.mark.parametrize(
    ("kind", "points", "expected"),
    [("rectangle", [[4, 4], [14, 10]], 60), ("circle", [[10, 10], [18, 10]], 64 * np.pi)],
)
def test_a_shape_of_two_points_has_its_area(read, kind, points, expected):
    shape = {"label": "target", "shape_type": kind, "points": points}
    [row] = read([{"image": "a.png", "text": "it", "shapes": [shape]}])
    assert area(row) == pytest.approx(expected, rel=0.05)


def test_lvis_names_its_images_by_address_and_marks_partly_annotated_classes(read, tmp_path):
    (tmp_path / "val2017").mkdir()
    (tmp_path / "a.png").rename(tmp_path / "val2017" / "a.png")
    image = {"id": 1, "coco_url": "http://localhost/val2017/a.png", "height": 20, "width": 40}
    document = {
        "images": [image | {"not_exhaustive_category_ids": [2]}],
        "categories": [{"id": 1, "name": "tea_cup"}, {"id": 2, "name": "spoon"}],
        "annotations": [
            {"id": i, "image_id": 1, "category_id": i, "segmentation": [SQUARE]} for i in (1, 2)
        ],
    }
    [row] = read(document)
    assert ("tea cup" in row.input, area(row)) == (True, 100)


def test_seg_zeros_mask_is_scaled_as_its_image_was(read, tmp_path):
    (tmp_path / "gt_masks").mkdir()
    mask = np.zeros((40, 80), bool)
    mask[:20, :20] = True
    Image.fromarray(mask).save(tmp_path / "gt_masks" / "7.png")
    sizes = {"img_width": 80, "img_height": 40}
    [row] = read([{"id": 7, "image": "a.png", "problem": "it", **sizes}])
    assert area(row) == 100
