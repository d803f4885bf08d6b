"""A medium's size and tokens are measured as the model sees them."""

import pytest
import torch
import transformers

from lever_grpo.data.chat.conversations import chat_row
from tests.support.vision import prompt_of


def measured(actor, prompt):
    """Return the size that the start-up check finds for a prompt's one medium."""
    [size] = actor.renderer.processor.measure_all([chat_row("?", media=prompt.media)]).values()
    return size


@pytest.mark.parametrize(
    ("family", "size", "seen_size", "tokens"),
    [
        ("qwen2", 120, (168, 84), 18),
        ("qwen3", 140, (192, 96), 18),
        ("qwen3_5", 140, (192, 96), 18),
        ("qwen3", "null", (256, 128), 32),
    ],
)
def test_media_size_gives_the_seen_size(make, media, family, size, seen_size, tokens):
    actor = make(family, f"media.size={size}")
    assert measured(actor, prompt_of(actor, image=media["large"])) == (tokens, seen_size)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_media_size_bounds_each_frame_in_training_and_in_the_export(make, media, family, tmp_path):
    actor = make(family, "media.size=96", "media.min_frames=8")
    actor.policy.export(tmp_path)
    exported = transformers.AutoProcessor.from_pretrained(tmp_path).video_processor
    for count in (2, 8):
        prompt = prompt_of(actor, video=[media["large"]] * count)
        width, height = measured(actor, prompt).seen_size
        assert (width, height) == {"qwen2": (112, 56), "qwen3": (128, 64)}[family]
        frames = torch.zeros(count, 3, 320, 640, dtype=torch.uint8)
        [grid] = exported([frames], do_sample_frames=False)["video_grid_thw"].tolist()
        assert grid == [count // 2, height // exported.patch_size, width // exported.patch_size]


def test_longer_timestamps_are_counted_in_a_clip_of_the_same_shape(make, media):
    actor = make("qwen3", "media.min_frames=5")
    short, long = (prompt_of(actor, video=media[name]) for name in ("clip", "long"))
    # The timestamps are 0.5, 2.5 and 4.0 against 20.0, 100.0 and 160.0, at a token for each byte.
    assert measured(actor, long).tokens - measured(actor, short).tokens == 5
    [expanded] = actor.backend.encoder.expand_placeholders([long]).prompts
    assert 0 <= len(long.tokens) - 1 + measured(actor, long).tokens - len(expanded) <= 2
