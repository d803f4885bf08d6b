"""How images and clips are read, and the models that only look at them."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from lever_grpo.config.section import Section

MAX_FRAMES = 1024  # that a model is shown of one clip


class Images(Section):
    size: Annotated[int, Field(ge=16, le=4096)] | None
    cache_gb: NonNegativeFloat


class Frames(Section):
    seconds_per_frame: PositiveFloat
    min_frames: PositiveInt
    max_frames: Annotated[int, Field(ge=1, le=MAX_FRAMES)]

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min_frames > self.max_frames:
            raise ValueError("media.min_frames is above media.max_frames")
        return self


class Media(Images, Frames):
    pass


class Segmenter(Section):
    name: str
    size: Annotated[int, Field(ge=128, le=2048, multiple_of=128)]
    coordinates: Literal["unit", "pixels"]


class ImageEncoder(Section):
    name: str | None
