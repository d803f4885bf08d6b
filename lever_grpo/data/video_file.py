"""Reading single frames of a video file, with PyAV."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from lever_grpo.data.limits import MAX_CLIP_FRAMES, MAX_PIXELS

# Playlists and the like name further files or addresses, so only plain containers are opened.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif,apng,h264,hevc,m4v,ivf,yuv4mpegpipe"
# A tag need not be UTF-8. PyAV 19 takes that by itself, and no longer has the option.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
)


@dataclass(frozen=True)
class Timeline:
    seconds: np.ndarray  # [frames], from 0
    stamps: np.ndarray | None  # the same on the stream's clock; None if it can't be sought by it
    keyframes: np.ndarray


@lru_cache(maxsize=64)
def timeline(path: Path, key: str) -> Timeline:
    """From the packets, with no decoding: a header's count and rate may be absent or untrue."""
    with _opened(path) as (container, stream):
        packets = []
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:
                packets.append((packet.pts, packet.is_keyframe, packet.duration or 0))
            if max(len(packets), stream.frames) > MAX_CLIP_FRAMES:
                raise ValueError(f"{path} has more than the limit of {MAX_CLIP_FRAMES:,} frames")
        if not packets:
            raise ValueError(f"{path} has no frames")
        # AVI numbers its packets in the order of decoding, which need not be that of showing.
        if container.format.name == "avi" or any(stamp is None for stamp, _, _ in packets):
            seconds = np.arange(len(packets)) / float(stream.average_rate or 25)
            return Timeline(seconds, None, np.zeros(1))
        stamps = np.unique([stamp for stamp, _, _ in packets])
        seconds = (stamps - stamps[0]) * float(stream.time_base)
        ends = max(stamp + length for stamp, _, length in packets) * float(stream.time_base)
        promised = _promised_seconds(container, stream)
        if ends < 0.9 * promised - np.diff(seconds).max(initial=0.1):
            raise ValueError(f"{path} is cut off after {ends:.1f} of {promised:.1f} seconds")
        keyframes = np.searchsorted(stamps, [stamp for stamp, is_key, _ in packets if is_key])
        return Timeline(seconds, stamps, keyframes)


def read_frames(path: Path, key: str, wanted: Sequence[int]) -> Iterator[Image.Image]:
    """The frames with these rising numbers, upright. Each is reached from its own keyframe."""
    line = timeline(path, key)
    with _opened(path) as (container, stream):
        frames, at = container.decode(stream), -1
        for number in wanted:
            skips = ((line.keyframes > at + 1) & (line.keyframes <= number)).any()
            if line.stamps is not None and skips and container.format.name != "mpegts":
                container.seek(int(line.stamps[number]), stream=stream)
                frames = container.decode(stream)
            for frame in frames:
                at = at + 1 if line.stamps is None else int(np.searchsorted(line.stamps, frame.pts))
                if at >= number:
                    yield frame.to_image().rotate(frame.rotation, expand=True)
                    break
            else:
                raise ValueError(f"{path} is damaged or cut off: frame {number} can't be decoded")


def _promised_seconds(container: Any, stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])  # Matroska's
    # The container's own length may be that of a longer sound track.
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0.0


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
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
