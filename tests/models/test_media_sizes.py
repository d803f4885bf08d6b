"""The start-up check decodes a medium once, for all ranks and all later runs."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from lever_grpo.data import pictures
from lever_grpo.data.chat.conversations import chat_row
from lever_grpo.data.clips import Segments, VideoClip, clip_of
from lever_grpo.data.pictures import Picture, picture_of
from lever_grpo.episodes.examples import build_examples
from lever_grpo.errors import UserError
from lever_grpo.models.vision import processor
from lever_grpo.models.vision.media_sizes import MediaSize, SizeCache, measure_media
from lever_grpo.recipes.model_source import ModelSource
from lever_grpo.runtime import ranks
from tests.support.commands import composed
from tests.support.vision import noise, write_image, write_video


@pytest.fixture
def start(qwen_vl, tmp_path, monkeypatch):
    """A function that checks media as a new run does, and returns sizes and the kinds decoded."""
    decoded, decode = [], processor.MediaProcessor._decode_views
    monkeypatch.setattr(
        processor.MediaProcessor,
        "_decode_views",
        lambda self, medium: decoded.append(medium.kind) or decode(self, medium),
    )

    def start(media, *overrides, model=qwen_vl):
        decoded.clear()
        config = composed("experiment=custom", f"model.name={model}", *overrides)
        renderer = ModelSource(config, None).renderer
        rows = [chat_row("What?", media=(medium,), where="a row") for medium in media]
        examples = build_examples(rows, renderer, 10**4, config.data, str(tmp_path / "cache"))
        return [(example.length, example.row.seen_size) for example in examples], sorted(decoded)

    return start


@pytest.fixture
def image(tmp_path):
    return picture_of(write_image(tmp_path / "a.png", size=(112, 56)))


@pytest.fixture
def clip(tmp_path):
    return clip_of(write_video(tmp_path / "a.mp4", [noise(i) for i in range(12)]), tmp_path)


def test_a_second_start_decodes_nothing_and_finds_the_same(start, image, clip):
    sizes, decoded = start([image, clip])
    assert ([seen for _, seen in sizes], decoded) == ([(112, 56), (56, 56)], ["image", "video"])
    assert start([image, clip], "seed=1", "media.cache_gb=0") == (sizes, [])


def test_embedded_media_are_known_in_another_process(start, image, clip):
    def embedded():
        pictures._scratch_folder.cache_clear()  # each process has its own folder
        return [picture_of(image.path.read_bytes()), clip_of(clip.source.read_bytes(), Path())]

    sizes, _ = start(embedded())
    assert start(embedded()) == (sizes, [])


@pytest.mark.slow
def test_whatever_changes_a_size_has_it_measured_again(start, image, clip, smol_vlm, monkeypatch):
    both, (sizes, _) = ["image", "video"], start([image, clip])
    for media, overrides, expected in [
        ([image, clip], ["media.size=28"], both),
        ([image, clip], ["media.min_frames=8"], ["video"]),
        ([image, replace(clip, segments=Segments((6, 6), 2, 6))], [], ["video"]),
    ]:
        new_sizes, decoded = start(media, *overrides)
        assert (decoded, new_sizes != sizes) == (expected, True)
    assert start([image, clip], model=smol_vlm)[1] == both
    monkeypatch.setattr(processor, "version", lambda _: "99")
    assert start([image, clip]) == (sizes, both)


def test_a_changed_image_is_measured_again_and_a_damaged_one_refused(start, image):
    start([image])
    write_image(image.path, size=(56, 84))
    assert start([picture_of(image.path)])[0][0][1] == (56, 84)
    image.path.write_bytes(image.path.read_bytes()[:80])
    for _ in range(2):
        with pytest.raises(UserError, match="damaged"):
            start([picture_of(image.path)])


def test_a_video_that_changed_where_its_key_does_not_look_is_refused(start, clip):
    start([clip])
    stat = clip.source.stat()
    clip.source.write_bytes(bytes(stat.st_size))
    os.utime(clip.source, ns=(stat.st_atime_ns, stat.st_mtime_ns + 10**9))
    with pytest.raises(UserError, match="damaged"):
        start([VideoClip(clip.source, clip.key)])


def test_an_error_is_not_remembered(start, image):
    moved = image.path.rename(image.path.with_name("away.png"))
    with pytest.raises(UserError):
        start([image])
    moved.rename(image.path)
    assert start([image])[0][0][1] == (112, 56)


@pytest.mark.parametrize("failing_rank", [None, 1])
def test_ranks_share_the_decoding_and_finish_without_one_that_fails(
    tmp_path, monkeypatch, failing_rank
):
    media = [Picture(Path(), str(i)) for i in range(3 * 128)]
    local, decoded = threading.local(), []
    monkeypatch.setattr(ranks, "world_size", lambda: 3)
    monkeypatch.setattr(ranks, "rank", lambda: local.rank)
    same_pace = threading.Barrier(3, timeout=30)

    class PacedCache(SizeCache):
        def put(self, sizes):
            super().put(sizes)
            if failing_rank is None:
                same_pace.wait()

    def run(rank):
        def measure(medium):
            if rank == failing_rank:
                raise UserError("planted")
            decoded.append(medium)
            return MediaSize(int(medium.key), (1, 2))

        local.rank = rank
        return measure_media(media, measure, PacedCache(tmp_path, lambda medium: medium.key))

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(run, rank) for rank in range(3)]
    expected = {medium: (int(medium.key), (1, 2)) for medium in media}
    for rank, future in enumerate(futures):
        assert future.exception() if rank == failing_rank else future.result() == expected
    assert failing_rank is not None or len(decoded) == len(media)
