"""Turning images and video clips into a model's inputs, with its `transformers` processor."""

import threading
from collections.abc import Sequence
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
from PIL import Image
from transformers.video_utils import VideoMetadata

from lever_grpo.config.media import Frames, Images
from lever_grpo.core.seeds import digest
from lever_grpo.data.clips import Footage, VideoClip
from lever_grpo.data.limits import MAX_CLIP_FRAMES, MAX_PIXELS
from lever_grpo.data.media import Medium
from lever_grpo.data.rows import Row
from lever_grpo.errors import UserError
from lever_grpo.models.vision.families import Family, Inputs
from lever_grpo.models.vision.media_sizes import MediaSize, SizeCache, measure_media
from lever_grpo.models.vision.qwen_vl import (
    Qwen2Vl,
    Qwen3Vl,
    Qwen3VlProcessorOnly,
    Qwen25Vl,
)
from lever_grpo.models.vision.smolvlm import SmolVlm

_TICKS_PER_SECOND = 1000  # frames are timed by this clock, whatever the file's frame rate
_MEASURING_VERSION = 2  # raise it when a change here or in `data/` makes cached sizes wrong
_FAMILIES: dict[str, type[Family]] = {  # by model type
    "smolvlm": SmolVlm,
    "qwen2_vl": Qwen2Vl,
    "qwen2_5_vl": Qwen25Vl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
}
Decoded = Image.Image | Footage


class MediaProcessor:
    """Decodes media and passes them through a vision-language model's `transformers` processor."""

    def __init__(self, processor: Any, model_type: str, settings: Images) -> None:
        self.hf_processor = processor
        self.settings = settings
        self.family = _family_of(model_type, processor)
        self.family.set_media_size(processor, settings.size, settings.tiles)
        tokens = {kind: getattr(processor, f"{kind}_token", None) for kind in ("image", "video")}
        self.placeholders = {kind: token for kind, token in tokens.items() if token}
        self._size_by_shape: dict[object, MediaSize] = {}
        self._lock = threading.Lock()

    def measure_all(
        self, rows: Sequence[Row], cache_dir: str | None = None
    ) -> dict[Medium, MediaSize | str]:
        """Decode the rows' media, and return each one's largest size or why it can't be read.

        Sizes are kept in `cache_dir`, if given, and a medium whose size is there is not decoded.
        """

        def size_or_error(medium: Medium) -> MediaSize | str:
            try:
                return self.measure(medium)
            except ValueError as error:
                return str(error).rstrip(".")
            except MemoryError:  # the row is not at fault, so it is never skipped
                where = next(row.where for row in rows if medium in row.media)
                raise UserError(f"{where}: there is not enough memory for its media.") from None

        media = list(dict.fromkeys(medium for row in rows for medium in row.media))
        cache = SizeCache(cache_dir, self._size_key) if cache_dir and media else None
        return measure_media(media, size_or_error, cache)

    def measure(self, medium: Medium) -> MediaSize:
        """Return a medium's largest size. Raises ValueError if it can't be read."""
        return max(self._measure(medium.kind, view) for view in self._decode_views(medium))

    def _size_key(self, medium: Medium) -> str:
        """Return a hash of a medium's identity and of all else that its size depends on."""
        is_clip = isinstance(medium, VideoClip)
        frames = self.settings.model_dump(include={*Frames.model_fields}) if is_clip else None
        return digest(self._fingerprint, frames, medium.identity())

    @cached_property
    def _fingerprint(self) -> str:
        """A hash of the processor with `media.size` applied, its tokenizer, and the code."""
        tokenizer = self.hf_processor.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        return digest(
            self.hf_processor.to_json_string(),
            backend.to_str() if backend else tokenizer.get_vocab(),
            type(self.family).__name__,
            [_MEASURING_VERSION, MAX_PIXELS, MAX_CLIP_FRAMES],
            [_installed_version(library) for library in ("transformers", "pillow", "av")],
        )

    def _decode_views(self, medium: Medium) -> Sequence[Decoded]:
        """Decode an image, or a stand-in for each way in which a clip's frames may be chosen."""
        if medium.kind not in self.placeholders:
            raise ValueError(f"it has a {medium.kind}, which the model does not read")
        if not isinstance(medium, VideoClip):
            return [medium.stand_in()]
        assert isinstance(self.settings, Frames)
        return medium.placeholder_footage(self.settings)

    def _measure(self, kind: str, decoded: Decoded) -> MediaSize:
        """Return a decoded medium's size, running the processor only for a shape that is new."""
        if isinstance(decoded, Footage):
            seconds = [_ticks(second) / _TICKS_PER_SECOND for second in decoded.seconds]
            timestamps = self.family.timestamp_lengths(self.hf_processor, seconds)
            shape: object = (len(decoded.frames), decoded.frames[0].size, timestamps)
        else:
            shape = decoded.size
        with self._lock:  # tokenizers are not thread-safe
            if shape not in self._size_by_shape:
                inputs = self._process(self.placeholders[kind], [decoded])
                seen_size = self.family.seen_size(self.hf_processor, inputs)
                self._size_by_shape[shape] = MediaSize(inputs["input_ids"].shape[1], seen_size)
            return self._size_by_shape[shape]

    def inputs(self, text: str, media: Sequence[Medium]) -> Inputs:
        """Decode the media, and return the model's inputs for a text with their placeholders."""
        try:
            decoded = list(map(self._decode, media))
            with self._lock:  # the next step may be sampled in another thread
                return self._process(text, decoded)
        except ValueError as error:
            raise UserError(f"Can't read a row's {media[0].kind}: {error}.") from None

    def _decode(self, medium: Medium) -> Decoded:
        """Load an image, or the frames of a clip that the settings choose."""
        if not isinstance(medium, VideoClip):
            return medium.load()
        assert isinstance(self.settings, Frames)
        return medium.load(self.settings)

    def _process(self, text: str, decoded: Sequence[Decoded]) -> Inputs:
        """Call the `transformers` processor on one text, with its images or its videos."""
        process = partial(
            self.hf_processor, text=[text], add_special_tokens=False, return_tensors="pt"
        )
        clips = [x.padded_to(self.family.min_frames) for x in decoded if isinstance(x, Footage)]
        if not clips:
            return dict(process(images=[decoded]))
        videos = [np.stack(list(map(np.asarray, clip.frames))) for clip in clips]
        inputs = process(
            videos=[videos],  # of one text
            video_metadata=list(map(_video_metadata, clips)),
            do_sample_frames=False,
            input_data_format="channels_last",
        )
        return self.family.with_frame_times(self.hf_processor, dict(inputs), clips)


def _video_metadata(footage: Footage) -> VideoMetadata:
    """Describe frames that are already sampled to the processor, with their times."""
    count = len(footage.frames)
    interval = (footage.seconds[-1] - footage.seconds[0]) / (count - 1) if count > 1 else 1.0
    return VideoMetadata(
        # Qwen works out the interval between frames from this total.
        total_num_frames=max(round(count * interval * _TICKS_PER_SECOND), 1),
        fps=_TICKS_PER_SECOND,
        duration=footage.duration,
        frames_indices=list(map(_ticks, footage.seconds)),
    )


def _ticks(seconds: float) -> int:
    """Return a time on the clock by which the processor is told of frames."""
    return round(seconds * _TICKS_PER_SECOND)


def _family_of(model_type: str, processor: Any) -> Family:
    """Return the family of a `transformers` model type, or else the one that fits its processor."""
    has_qwen3_processor = type(processor).__name__ == "Qwen3VLProcessor"
    return _FAMILIES.get(model_type, Qwen3VlProcessorOnly if has_qwen3_processor else Family)()


def _installed_version(library: str) -> str | None:
    """Return a library's version, or None if it is not installed under that name."""
    try:
        return version(library)
    except PackageNotFoundError:
        return None
