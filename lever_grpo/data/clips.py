"""A video file or a list of frame files, and which of its frames a model gets to see."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from lever_grpo.config.media import Frames
from lever_grpo.data.pictures import Picture, file_key, path_of, picture_of
from lever_grpo.seeds import digest


class Segments(NamedTuple):
    """A clip's actions. Training takes the same number of frames from each."""

    lengths: tuple[int, ...]  # in frames
    fewest: int
    most: int


class Footage(NamedTuple):
    frames: list[Image.Image]
    seconds: list[float]  # when each is shown
    duration: float


@dataclass(frozen=True)
class Clip:
    source: Path | tuple[Picture, ...]
    key: str
    list_fps: float = 1.0  # of a list of frames, which has no clock
    segments: Segments | None = None
    per_segment: int | None = None  # None spreads the frames over the whole clip
    negative: bool = False

    kind: ClassVar = "video"

    def for_training(self, rng: np.random.Generator) -> "Clip":
        """Evaluation never comes through here, since the segments would give away the answer."""
        if self.segments is None:
            return self
        count = rng.integers(self.segments.fewest, self.segments.most, endpoint=True)
        return replace(self, per_segment=int(count))

    def inverted(self) -> "Clip":
        return replace(self, negative=not self.negative)

    def variants(self) -> list["Clip"]:
        """Each way in which it may be shown."""
        counts = range(self.segments.fewest, self.segments.most + 1) if self.segments else ()
        return [self, *(replace(self, per_segment=count) for count in counts)]

    def load(self, settings: Frames) -> Footage:
        """Raises ValueError, with the cause."""
        seconds = self._seconds()
        numbers = self._choose(seconds, settings)
        if isinstance(self.source, Path):
            from lever_grpo.data.video_file import read_frames

            frames = read_frames(self.source, self.key, numbers)
        else:
            frames = [self.source[number].load() for number in numbers]
        frames = [frame.resize(frames[0].size) for frame in frames]
        frames = list(map(ImageOps.invert, frames)) if self.negative else frames
        return Footage(frames, seconds[numbers].tolist(), _duration(seconds))

    def _seconds(self) -> np.ndarray:
        from lever_grpo.data.video_file import timeline  # PyAV loads only for runs with video

        if isinstance(self.source, Path):
            return timeline(self.source, self.key).seconds
        return np.arange(len(self.source)) / self.list_fps

    def _choose(self, seconds: np.ndarray, settings: Frames) -> list[int]:
        if self.segments is None or self.per_segment is None:
            return evenly(seconds, settings)
        if (total := sum(self.segments.lengths)) > len(seconds):
            raise ValueError(
                f"frame_cnts add up to {total}, and the clip has {len(seconds)} frames"
            )
        return from_segments(self.segments.lengths, self.per_segment)


def clip_of(value: Any, folder: Path, fps: Any = None) -> Clip:
    if isinstance(value, list | tuple):
        if fps is not None and not (type(fps) in (int, float) and 0 < fps < 1e4):
            raise ValueError(f"fps must be a number above 0, and is {fps!r}")
        frames = tuple(picture_of(one, folder) for one in value)
        return Clip(frames, digest([one.key for one in frames])[:24], fps or 1.0)
    path = path_of(value, folder)
    return Clip(path, file_key(path, whole=False))


def evenly(seconds: np.ndarray, settings: Frames) -> list[int]:
    """Spaced by time, not by number, since the frame rate may vary. No frame comes twice."""
    count = round(_duration(seconds) / settings.seconds_per_frame)
    count = min(max(count, settings.min_frames), settings.max_frames)
    if count >= len(seconds):
        return list(range(len(seconds)))
    places = np.interp(np.linspace(0, seconds[-1], count), seconds, np.arange(len(seconds)))
    return np.unique(places.round().astype(int)).tolist()


def from_segments(lengths: tuple[int, ...], count: int) -> list[int]:
    spans = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    spread = np.concatenate([np.linspace(start, end - 1, count) for start, end in spans])
    return np.unique(spread.round().astype(int)).tolist()


def _duration(seconds: np.ndarray) -> float:
    """The last frame lasts as long as the others do on average."""
    return float(seconds[-1] * len(seconds) / max(len(seconds) - 1, 1))
