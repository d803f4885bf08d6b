"""These fixtures give media files, and an actor of each vision family."""

from functools import partial

import pytest

from tests.support import vision
from tests.support.language import Actor
from tests.support.vision import noise, write_image, write_video

# The real model, on small tiles and few frames, so that the tests stay quick.
SMALL = ("media.size=128", "media.min_frames=2", "media.max_frames=2", "sampling.max_new_tokens=3")
SAVERS = {
    "qwen2": vision.save_qwen2_vl,
    "qwen3": vision.save_qwen3_vl,
    "qwen3_moe": partial(vision.save_qwen3_vl, experts=4),
    "qwen3_5": vision.save_qwen3_5,
}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    sizes = {"a": (56, 56), "b": (56, 56), "wide": (140, 56)}
    files = {
        k: write_image(folder / f"{k}.png", i, size) for i, (k, size) in enumerate(sizes.items())
    }
    frames = [noise(i) for i in range(9)]
    files["clip"] = write_video(folder / "clip.mp4", frames[:5], seconds=[0, 1, 2, 3, 4])
    files["slow"] = write_video(folder / "slow.mp4", frames[:5], seconds=[0, 2, 4, 6, 8])
    files["other"] = write_video(folder / "other.mp4", frames[4:], seconds=[0, 1, 2, 3, 4])
    files["uneven"] = write_video(folder / "uneven.mp4", frames[:5], seconds=[0, 1, 7, 8, 9])
    files["long"] = write_video(folder / "long.mp4", frames[:5], seconds=[0, 40, 80, 120, 160])
    files["large"] = write_image(folder / "large.png", size=(640, 320))
    return files


@pytest.fixture(scope="module")
def make(qwen_vl, smol_vlm, tmp_path_factory):
    models = {"qwen": qwen_vl, "smol": smol_vlm, "real": vision.REAL}

    def make(family, *overrides):
        if family not in models:
            models[family] = SAVERS[family](tmp_path_factory.mktemp(family))
        # Qwen3.5 loads as a text model, unless the rows have media or it starts from a processor.
        start = models[family] if family == "qwen3_5" else None
        return Actor(models[family], *SMALL * (family == "real"), *overrides, start=start)

    return make
