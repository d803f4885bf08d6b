"""The image that the policy sees, with SAM2's first mask drawn on it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from lever_grpo.core.rollouts import Prediction
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.pictures import Picture
from lever_grpo.tasks.negative_points import masks
from lever_grpo.tasks.negative_points.answers import Marks
from lever_grpo.tasks.negative_points.pictures import outlined, overlay


@dataclass(frozen=True, kw_only=True)
class FirstMask(Picture):
    """A picture with a rough box and its mask on it. SAM2 runs only when the pixels are needed."""

    original: Picture
    marks: Marks  # the rough box alone
    segment: Callable[[Picture, Marks], masks.Rle] = field(compare=False, repr=False)

    @classmethod
    def of(cls, row: ChatRow) -> "FirstMask":
        """Return a row's picture."""
        assert isinstance(row.media[0], FirstMask)
        return row.media[0]

    def mask(self) -> np.ndarray:
        """Return the first mask, as booleans [height, width]."""
        return masks.decode(self.segment(self.original, self.marks))

    def load(self) -> Image.Image:
        return overlay(self.original.load(), self.mask(), self.marks.scaled(1, 1, 4))

    def stand_in(self) -> Image.Image:
        return self.original.load()


def before_and_after(row: ChatRow, prediction: Prediction) -> Image.Image:
    """Return what the policy saw, beside the mask after its points with the truth outlined."""
    picture, details = FirstMask.of(row), prediction.details
    image = outlined(picture.original.load(), masks.decode(row.columns["mask"]))
    both = Image.new("RGB", (2 * image.width, image.height))
    both.paste(picture.load())
    both.paste(overlay(image, masks.decode(details["mask"]), details["marks"]), (image.width, 0))
    return both
