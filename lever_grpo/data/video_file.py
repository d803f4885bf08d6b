"""Reading single frames of a video file, with PyAV."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image, ImageOps

from lever_grpo.data.limits import MAX_CLIP_FRAMES, MAX_PIXELS

# Playlists and the like name further files or addresses, so only plain containers are opened.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif,apng,h264,hevc,m4v,ivf,yuv4mpegpipe"
# A tag need not be UTF-8. PyAV 19 takes that by itself, and no longer has the option.
_ANY_TAGS: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


class Timeline(NamedTuple):
    """When each frame of a video is shown, and which frames are keyframes."""

    seconds: np.ndarray  # [frames], from 0
    stamps: np.ndarray | None  # the same on the stream's clock; None if it can't be sought by it
    keyframes: np.ndarray  # their frame numbers


@lru_cache(maxsize=64)
def read_timeline(path: Path, key: str) -> Timeline:
    """Read a video's frame times. `key` is its content hash, which keeps the cache fresh.

    The times come from the packets, with no decoding, since a header's count and rate may be absent
    or untrue. Raises ValueError if the file is cut off or has too many frames.
    """
    with _open_video(path) as (container, stream):
        packets, decoded_at = [], []
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:
                packets.append((packet.pts, packet.is_keyframe, packet.duration or 0))
                decoded_at.append(packet.dts)
            if max(len(packets), stream.frames) > MAX_CLIP_FRAMES:
                raise ValueError(f"{path} has more than the limit of {MAX_CLIP_FRAMES:,} frames")
        if not packets:
            raise ValueError(f"{path} has no frames")
        if container.format.name == "avi":  # whose clock is that of decoding, and not of showing
            seconds = (np.array(decoded_at) - decoded_at[0]) * float(stream.time_base)
            return Timeline(seconds, None, np.zeros(1))
        if any(stamp is None for stamp, _, _ in packets):
            seconds = np.arange(len(packets)) / float(stream.average_rate or 25)
            return Timeline(seconds, None, np.zeros(1))
        stamps = np.unique([stamp for stamp, _, _ in packets])
        seconds = (stamps - stamps[0]) * float(stream.time_base)
        end = max(stamp + length for stamp, _, length in packets) * float(stream.time_base)
        declared = _declared_seconds(container, stream)
        if end < 0.9 * declared - np.diff(seconds).max(initial=0.1):
            raise ValueError(f"{path} is cut off after {end:.1f} of {declared:.1f} seconds")
        keyframes = np.searchsorted(stamps, [stamp for stamp, is_key, _ in packets if is_key])
        return Timeline(seconds, stamps, keyframes)


def read_frames(path: Path, key: str, wanted: Sequence[int]) -> Iterator[Image.Image]:
    """Yield the frames with these rising numbers, as a player shows them.

    Each is decoded from its keyframe. If a seek misses it, the rest are decoded from the start.
    """
    timeline, done = read_timeline(path, key), 0
    for seeks in (True, False) if timeline.stamps is not None else (False,):
        with _open_video(path) as (container, stream):
            for frame in _find_frames(container, stream, timeline, wanted[done:], seeks):
                done += 1
                yield _as_shown(frame, stream)
        if done == len(wanted):
            return
    raise ValueError(f"{path} is damaged or cut off: frame {wanted[done]} can't be decoded")


def _find_frames(
    container: Any, stream: Any, timeline: Timeline, wanted: Sequence[int], seeks: bool
) -> Iterator[Any]:
    """Yield the wanted frames, up to the first that is not found."""
    _, stamps, keyframes = timeline
    frames, position = container.decode(stream), -1
    # After a seek in one of MPEG's streams, frames may get wrong stamps.
    has_index = not container.format.name.startswith("mpeg")
    for number in wanted:
        earlier = keyframes[(keyframes > position + 1) & (keyframes <= number)]
        if seeks and has_index and stamps is not None and len(earlier):
            container.seek(int(stamps[earlier.max()]), stream=stream)
            frames = container.decode(stream)
        for frame in frames:
            if stamps is None or frame.pts is None:
                position += 1
            else:
                position = int(np.searchsorted(stamps, frame.pts))
            if position >= number:
                break
        if position < number or (seeks and (position > number or frame.is_corrupt)):
            return
        yield frame


def _as_shown(frame: Any, stream: Any) -> Image.Image:
    """Return a frame with square pixels, and turned or mirrored as its display matrix says."""
    image = frame.to_image()
    width = round(image.width * (stream.sample_aspect_ratio or 1))
    if 0 < width * image.height <= MAX_PIXELS:
        image = image.resize((width, image.height))
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None:
        a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()
        image = ImageOps.flip(image) if a * d < b * c else image
    return image.rotate(frame.rotation, expand=True)


def _declared_seconds(container: Any, stream: Any) -> float:
    """Return the video's length according to its header, or 0 if that does not tell."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])  # Matroska's
    # The container's own length may be that of a longer sound track.
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0.0


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield a file's container and first video stream. Raise ValueError if they are unusable."""
    try:
        options = {"format_whitelist": _CONTAINERS}
        with av.open(str(path), container_options=options, **_ANY_TAGS) as container:
            if not container.streams.video:
                raise ValueError(f"{path} has no video stream")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise ValueError(f"{path} has a codec that PyAV can't decode")
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise ValueError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels")
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # later frames may grow
            yield container, stream
    except av.FFmpegError:
        raise ValueError(f"{path} is damaged, cut off or not a video") from None
