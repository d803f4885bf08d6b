"""Each full-size experiment starts and steps, on a tiny model of its real class."""

import numpy as np
import pytest
import transformers

from lever_grpo.config.files import group_options
from lever_grpo.tasks.negative_points.segmenter import Sam2
from tests.support import models, vision
from tests.support.commands import composed

pytestmark = pytest.mark.slow

SMALL = "data.train=null data.max_train=8 data.max_val=2 data.max_test=2 grpo.max_steps=2"


def box_as_mask(_, picture, marks):
    """Stand in for SAM2, whose random weights would give no SFT target."""
    mask = np.zeros(picture.size()[::-1], dtype=bool)
    left, top, right, bottom = (np.array(marks.box) * (picture.size() * 2)).astype(int)
    mask[top:bottom, left:right] = True
    return mask


@pytest.mark.parametrize("name", [x for x in group_options()["experiment"] if x.endswith("_full")])
def test_it_starts_and_steps(name, train, qwen_vl, tmp_path, monkeypatch):
    config = composed(f"experiment={name}", "data.train=null")
    settings = [f"experiment={name}", *SMALL.split()]
    if "VL" in config.model.name:
        settings += [f"model.name={qwen_vl}", "media.size=56"]
    else:
        family = "Llama" if "Llama" in config.model.name else "Qwen2"
        settings += [f"model.name={models.save_chat(tmp_path / 'model', family)}"]
    if config.task == "selector":
        clip = vision.save_clip(tmp_path / "clip")
        settings += [f"selector.encoder={clip}", f"image_encoder.name={clip}", "rce.epochs=0"]
        settings += ["doctor.on_fault=warn"]  # a random reader is never right
    else:
        settings += ["sampling.max_new_tokens=16", "grpo.prompts_per_step=2"]
        settings += ["sft.max_steps=1"] if config.sft.max_steps else []
    if name in ("negative_points_full", "refine_mask_full"):
        monkeypatch.setattr(Sam2, "mask", box_as_mask)
        transformers.Sam2Config().save_pretrained(tmp_path / "sam")
        settings += [f"segmenter.name={tmp_path}/sam"]
    run = train(*settings)
    assert run.summary["status"] == "finished"
    assert np.isfinite(run.curve("grad_norm")).tolist() == [True, True]
