"""The settings for reading images and clips, and for the frozen models that take images."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from lever_grpo.config import markers as mark
from lever_grpo.config.section import Section

MAX_FRAMES = 1024  # the most frames of one clip that a model is shown


class Images(Section):
    """The size that images are scaled to, and the memory for caching their features."""

    size: Annotated[int, Field(ge=16, le=4096)] | None
    tiles: bool
    cache_gb: Annotated[NonNegativeFloat, mark.FreeOnResume, mark.FreeOnPredict]


class Frames(Section):
    """How many evenly spaced frames are taken from a clip."""

    seconds_per_frame: PositiveFloat
    min_frames: PositiveInt
    max_frames: Annotated[int, Field(ge=1, le=MAX_FRAMES)]

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_frames > self.max_frames:
            raise ValueError("media.min_frames is above media.max_frames")
        return self


class Media(Images, Frames):
    """The `media` section of a language model, which may read both images and clips."""


class Segmenter(Section):
    """The model that turns the policy's points into a mask."""

    name: Annotated[str, mark.LocalPath, mark.FreeOnPredict]
    size: Annotated[int, Field(ge=128, le=2048, multiple_of=128), mark.FreeOnPredict]
    coordinates: Literal["unit", "pixels"]


class ImageEncoder(Section):
    """The model that embeds a selector's images. Rows have no images if `name` is null."""

    name: Annotated[str | None, mark.LocalPath]
