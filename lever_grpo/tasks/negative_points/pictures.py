"""Drawing a predicted mask, its box and both kinds of point on an image."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from lever_grpo.core.rollouts import Prediction
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.files import atomic_write
from lever_grpo.data.pictures import Picture
from lever_grpo.tasks.negative_points import masks
from lever_grpo.tasks.negative_points.scoring import Scorer

# Colours, as RGB.
_MASK, _BOX, _POINT, _NEGATIVE = (200, 0, 255), (255, 160, 0), (0, 230, 90), (255, 40, 40)


def save_prediction(scorer: Scorer, row: ChatRow, answer: str, stem: Path) -> dict[str, Any]:
    """Save an answer's mask and an overlay of it as PNG files named after `stem`, for `predict`.

    Returns whether the answer is valid, its marks in the image's own pixels, and the two paths.
    """
    image, marks = scorer.picture(row).load(), scorer.notation.read(answer, row)
    mask = scorer.mask(row, marks) if marks else np.zeros(image.size[::-1], dtype=bool)
    pixels = marks and marks.scaled(*image.size, 1)
    images = {
        "mask": Image.fromarray(mask),
        "picture": overlay(image, mask, marks.scaled(1, 1, 4) if marks else None),
    }
    paths = {name: stem.with_name(f"{stem.name}.{name}.png") for name in images}
    for name, path in paths.items():
        with atomic_write(path) as tmp:
            images[name].save(tmp, "png")
    files = {name: str(path) for name, path in paths.items()}
    return {"valid": bool(marks), **(pixels or {}), **files}


def draw_prediction(row: ChatRow, prediction: Prediction) -> Image.Image:
    """Return the row's image with the prediction drawn on it, and the truth outlined in black."""
    assert isinstance(row.media[0], Picture)
    image = outlined(row.media[0].load(), masks.decode(row.columns["mask"]))
    return overlay(image, masks.decode(prediction.details["mask"]), prediction.details["marks"])


def outlined(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Return the image with the mask's edge drawn in black."""
    pixels = np.array(image)
    pixels[mask & ~ndimage.binary_erosion(mask, iterations=max(*mask.shape, 200) // 200)] = 0
    return Image.fromarray(pixels)


def overlay(image: Image.Image, mask: np.ndarray, marks: Mapping[str, Any] | None) -> Image.Image:
    """Return the image with the mask tinted, and any marks (in 0..1) drawn on top."""
    tinted = Image.blend(image, Image.new("RGB", image.size, _MASK), 0.45)
    image = Image.composite(tinted, image, Image.fromarray(mask))
    if marks is None:
        return image
    pen, width = ImageDraw.Draw(image), max(*image.size, 320) // 160
    pen.rectangle((np.array(marks["bbox"]) * (image.size * 2)).tolist(), outline=_BOX, width=width)
    styles = {"points": (pen.ellipse, _POINT), "negative_points": (pen.rectangle, _NEGATIVE)}
    for key, (shape, colour) in styles.items():
        for x, y in np.reshape(marks[key], (-1, 2)) * image.size:
            radius = 2.5 * width
            shape((x - radius, y - radius, x + radius, y + radius), fill=colour, outline="white")
    return image
