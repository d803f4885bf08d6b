from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import datasets
import numpy as np
import pytest
from PIL import Image, ImageOps

from lever_grpo.config.media import Frames
from lever_grpo.data import pictures, video_file
from lever_grpo.data.clips import Segments, clip_of, evenly_spaced_frames, frames_per_segment
from lever_grpo.data.media import media_of
from lever_grpo.data.memory import MemoryCache
from lever_grpo.data.pictures import picture_of
from lever_grpo.data.records import BadRows, Record
from lever_grpo.data.tables.sources import read_table
from tests.support.commands import data_settings
from tests.support.vision import noise, write_video

FRAMES = Frames(seconds_per_frame=2, min_frames=4, max_frames=8)


def numbered(count, size=(32, 16)):
    return [Image.new("RGB", size, (4 * n,) * 3) for n in range(count)]


def numbers_of(footage):
    return [round(np.mean(frame) / 4) for frame in footage.frames]


def close(a, b):
    return np.abs(np.asarray(a, dtype=int) - np.asarray(b)).mean() < 6


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "jpg"), ("I;16", "png")],
)
def test_every_mode_reads_as_the_same_rgb(tmp_path, mode, suffix):
    grey = noise(0).convert("L")
    image = (
        Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
        if mode == "I;16"
        else grey.convert(mode)
    )
    image.save(tmp_path / f"é a.{suffix}")
    assert close(picture_of(f"é a.{suffix}", tmp_path).load(), grey.convert("RGB"))


def test_clear_pixels_are_white_and_exif_rotation_is_applied(tmp_path):
    assert picture_of(Image.new("RGBA", (2, 2))).load().getpixel((0, 0)) == (255, 255, 255)
    upright, exif = noise(0, (64, 32)), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    picture = picture_of(tmp_path / "a.jpg")
    assert picture.size() == (64, 32)
    assert close(picture.load(), upright)


def test_embedded_bytes_have_their_files_key(tmp_path):
    noise(0).save(tmp_path / "a.png")
    embedded = picture_of({"bytes": (tmp_path / "a.png").read_bytes(), "path": "gone.png"})
    assert embedded.key == picture_of("a.png", tmp_path).key != picture_of(noise(1)).key
    assert close(embedded.load(), noise(0))


@pytest.mark.parametrize(
    ("keep", "expected"),
    [(None, "there is no file"), (0, "is empty"), (0.01, "damaged"), (0.6, "cut off")],
)
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.mp4", "a.mkv"])
def test_a_bad_file_is_named(tmp_path, name, keep, expected):
    path, is_clip = tmp_path / name, name[2] == "m"
    if keep is not None:
        write_video(path, [noise(i) for i in range(60)]) if is_clip else noise(0, (300, 300)).save(
            path
        )
        path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(ValueError, match=expected) as error:
        clip_of(name, tmp_path).load(FRAMES) if is_clip else picture_of(name, tmp_path).load()
    assert str(path) in str(error.value)


def test_limits_addresses_and_playlists(tmp_path, monkeypatch):
    clip = write_video(tmp_path / "a.mp4", numbered(20))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(ValueError, match="not a video"):
        clip_of("list.mp4", tmp_path).load(FRAMES)
    with pytest.raises(ValueError, match="only local files"):
        picture_of("https://example.invalid/a.png")
    monkeypatch.setattr(pictures, "MAX_PIXELS", 100)
    monkeypatch.setattr(video_file, "MAX_CLIP_FRAMES", 10)
    with pytest.raises(ValueError, match="limit of 100 pixels"):
        picture_of(noise(0)).load()
    with pytest.raises(ValueError, match="limit of 10 frames"):
        clip_of(clip, tmp_path).load(FRAMES)


@pytest.mark.parametrize(("seconds", "count"), [(1, 4), (8, 4), (12, 6), (16, 8), (600, 8)])
def test_one_frame_every_two_seconds_within_four_to_eight(seconds, count):
    chosen = evenly_spaced_frames(np.arange(10 * seconds) / 10, FRAMES)
    assert (len(chosen), chosen[0], chosen[-1]) == (count, 0, 10 * seconds - 1)
    assert np.ptp(np.diff(chosen)) <= 1


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "h264"])
def test_the_right_frames_come_from_any_container(tmp_path, suffix):
    footage = clip_of(write_video(tmp_path / f"a.{suffix}", numbered(58)), tmp_path).load(FRAMES)
    assert numbers_of(footage) == [0, 19, 38, 57]
    assert suffix == "h264" or footage.seconds == pytest.approx([0, 1.9, 3.8, 5.7])


def test_a_tag_that_is_not_utf_8_does_no_harm(tmp_path):
    path = Path(write_video(tmp_path / "a.mkv", numbered(3)))
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert len(video_file.read_timeline(path, "").seconds) == 3


def test_a_variable_rate_few_frames_rotation_and_frame_files(tmp_path):
    def load(frames, **options):
        return clip_of(write_video(tmp_path / "a.mp4", frames, **options), tmp_path).load(FRAMES)

    uneven = load(numbered(13), seconds=[*np.arange(10) / 10, 2, 4, 6])
    assert (numbers_of(uneven), uneven.seconds) == ([0, 10, 11, 12], pytest.approx([0, 2, 4, 6]))
    assert numbers_of(load(numbered(2))) == [0, 1]
    upright = noise(0, (32, 64))
    assert close(
        load([upright.rotate(-90, expand=True)], rotation=90).frames[0].convert("L"),
        upright.convert("L"),
    )
    assert numbers_of(clip_of(numbered(7), tmp_path).load(FRAMES)) == [0, 2, 4, 6]


def test_only_the_frames_needed_are_decoded(tmp_path, monkeypatch):
    clip, stamps, search = (
        clip_of(write_video(tmp_path / "a.mp4", numbered(60), keyframes=4), tmp_path),
        [],
        np.searchsorted,
    )
    clip.load(FRAMES)
    monkeypatch.setattr(
        np, "searchsorted", lambda *a: stamps.append(a) or search(*a)
    )  # once a frame
    assert numbers_of(clip.load(FRAMES)) == [0, 20, 39, 59]
    assert 4 <= len(stamps) <= 4 * 4


def test_training_takes_k_frames_of_each_segment_and_evaluation_none(tmp_path):
    assert frames_per_segment((15, 11), 3) == [0, 7, 14, 15, 20, 25]
    assert frames_per_segment((2, 4), 4) == [0, 1, 2, 3, 4, 5]
    clip = replace(clip_of(numbered(26), tmp_path), segments=Segments((15, 11), 4, 8))
    drawn = [
        numbers_of(clip.for_training(np.random.default_rng(i)).load(FRAMES)) for i in range(40)
    ]
    assert {(sum(n < 15 for n in numbers), len(numbers)) for numbers in drawn} == {
        (k, 2 * k) for k in range(4, 9)
    }
    assert numbers_of(clip.load(FRAMES)) == evenly_spaced_frames(np.arange(26.0), FRAMES)


def test_the_memory_cache_keeps_to_its_limit_but_for_what_it_holds():
    made = []
    cache = MemoryCache(lambda key: made.append(key) or key, lambda _: 10**9, gigabytes=2)
    assert [cache[key] for key in "abacab"] == list("abacab")
    cache.hold("xyz")
    assert [cache[key] for key in "xyzxyz"] == list("xyzxyz")
    assert "".join(made) == "abcbxyz"


def test_memory_caches_share_one_limit_and_evict_the_oldest_of_all():
    made = []
    letters, digits = (
        MemoryCache(lambda key: made.append(key) or key, lambda _: 10**9, gigabytes=3)
        for _ in range(2)
    )
    for key in "a1ba2" + "ba1":  # 2 evicts 1, which is older than a and b
        assert (digits if key.isdigit() else letters)[key] == key
    assert "".join(made) == "a1b21"
    assert len(letters._entries) + len(digits._entries) == 3


def test_a_share_of_a_file(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(200)))
    kept = [
        record.fields["n"]
        for record in read_table(f"{tmp_path}/a.jsonl%30", "train", [], BadRows(False))
    ]
    assert len(kept) == pytest.approx(60, abs=1)
    assert sum(n % 2 for n in kept) == pytest.approx(30, abs=3)


def test_images_that_differ_only_in_their_middle_have_different_keys(tmp_path):
    for colour in ("red", "blue"):
        image = Image.new("RGB", (1024, 1024), "white")
        image.paste(colour, (500, 500, 520, 520))
        image.save(tmp_path / f"{colour}.bmp")
    assert picture_of(tmp_path / "red.bmp").key != picture_of(tmp_path / "blue.bmp").key


def test_a_reward_function_gets_the_image_upright_too(tmp_path):
    (exif := Image.Exif())[274] = 6
    noise(0, (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    picture = picture_of(tmp_path / "a.jpg")
    assert picture.open().size == picture.load().size == (20, 40)


def test_a_clip_may_be_one_frame_or_embedded_bytes(tmp_path):
    noise(0).save(tmp_path / "a.jpg")
    embedded = {
        "bytes": Path(write_video(tmp_path / "a.mp4", numbered(9))).read_bytes(),
        "path": "x",
    }
    for video, frames in ((["a.jpg"], 1), (embedded, 4)):
        [clip] = media_of(Record("", {"video": video}), data_settings(media_root=str(tmp_path)))
        assert len(clip.load(FRAMES).frames) == frames


def test_a_data_sets_images_stay_bytes_and_its_mixed_fields_stay_as_written(monkeypatch):
    rows = [{"x": "hi", "images": []}, {"x": {"a": 1}, "images": [noise(1)]}]
    features = datasets.Features(x=datasets.Json(), images=datasets.List(datasets.Image()))
    table = datasets.Dataset.from_list(rows, features)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: table)
    loaded = [record.fields for record in read_table("hf:some/rows", "train", (), BadRows(False))]
    assert [row["x"] for row in loaded] == ["hi", {"a": 1}]
    assert close(picture_of(loaded[1]["images"][0]["bytes"]).load(), noise(1))


def test_a_png_is_not_decoded_to_learn_that_it_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(0, (64, 32)).save(tmp_path / "plain.png")
    noise(0, (64, 32)).save(tmp_path / "turned.png", exif=exif)
    assert picture_of("plain.png", tmp_path).open().tile  # what is still to be decoded
    turned = picture_of("turned.png", tmp_path)
    assert turned.size() == turned.open().size == (32, 64)


def test_stand_ins_have_the_shape_and_times_of_each_way_to_show_a_clip(tmp_path):
    clip = clip_of(write_video(tmp_path / "a.mp4", numbered(12)), tmp_path)
    clip = replace(clip, segments=Segments((3, 4), 2, 9))
    shown = [replace(clip, per_segment=count).load(FRAMES) for count in (None, 2, 3, 9)]
    assert [
        (len(footage.frames), footage.seconds) for footage in clip.placeholder_footage(FRAMES)
    ] == [(len(footage.frames), footage.seconds) for footage in shown]


@pytest.mark.parametrize(("top", "mode"), [(4095, np.uint16), (1.0, np.float32)])
def test_a_scan_keeps_its_contrast(tmp_path, top, mode):
    Image.fromarray(np.array([[0, top / 2, top]]).astype(mode)).save(tmp_path / "a.tiff")
    greys = np.asarray(picture_of(tmp_path / "a.tiff").load())[0, :, 0]
    assert greys.tolist() == pytest.approx([0, 127, 255], abs=1)


def test_a_video_is_shown_with_square_pixels_and_mirrored_as_it_says(tmp_path):
    image = noise(0, (32, 32))
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, width=32, height=32, options={"crf": "1"})
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(0, hflip=True)
        container.mux([*stream.encode(av.VideoFrame.from_image(image)), *stream.encode()])
    [frame] = video_file.read_frames(tmp_path / "a.mp4", "key", [0])
    assert close(frame, ImageOps.mirror(image).resize((64, 32)))


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mjpeg"), ("a.mkv", "libx264")])
def test_a_video_of_variable_rate_keeps_its_times(tmp_path, name, codec):
    ticks = [0, 1, 2, 30, 31, 70]
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, 10, width=32, height=16)
        stream.pix_fmt = "yuvj420p"
        for tick, image in zip(ticks, numbered(6), strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    seconds = video_file.read_timeline(tmp_path / name, name).seconds
    assert (10 * seconds).tolist() == pytest.approx(ticks)
