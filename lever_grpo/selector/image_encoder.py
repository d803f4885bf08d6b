"""A frozen image encoder beside the text encoder, for rows that have both."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lever_grpo.core.seeds import digest
from lever_grpo.data.rows import Row
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.selector.encoder import TextEncoder, embed_with_cache


class PairEncoder(TextEncoder):
    """An encoder of rows that have a text and an image, with a frozen model for each."""

    uses_clip_pooler = True

    def __init__(self, name: str, image_name: str, cache_dir: str, device: torch.device) -> None:
        super().__init__(name, cache_dir, device)
        self.image_name = image_name

    def embed_rows(self, rows: Sequence[Row]) -> Tensor:
        """Embed each row's text and image and concatenate them, [rows, views, text + image dim].

        The two parts have equal norms, so the cosine of two rows is the mean of their texts' cosine
        and their images'.
        """
        identity, pictures = pretrained.identity(self.image_name), [row.media[0] for row in rows]
        keys = {picture: digest(identity, "image", picture.key) for picture in pictures}
        images = embed_with_cache(self.cache, keys, self._embed_images, pictures)
        parts = [super().embed_rows(rows), F.normalize(images, dim=-1)]
        return F.normalize(torch.cat(parts, dim=-1), dim=-1)

    @torch.no_grad()
    def _embed_images(self, pictures: list[Any]) -> np.ndarray:
        """Embed a batch of images, [images, 2, dim]: the pooled output and the middle layer's mean.

        The middle layer keeps more of an image's appearance.
        """
        processor, model = self._processor_and_model
        try:
            inputs = [processor(picture.load(), return_tensors="pt") for picture in pictures]
        except ValueError as error:
            raise UserError(f"Can't read an image: {error}.") from None
        pixels = torch.cat([encoded.pixel_values for encoded in inputs])
        output = model(pixels.to(self.device), output_hidden_states=True)
        middle = output.hidden_states[len(output.hidden_states) // 2].mean(1)
        return torch.stack([output.pooler_output, middle], dim=1).cpu().numpy()

    @cached_property
    def _processor_and_model(self) -> tuple[Any, Any]:
        model = pretrained.load("AutoModel", self.image_name, dtype=torch.float32)
        processor = pretrained.load("AutoImageProcessor", self.image_name)
        return processor, getattr(model, "vision_model", model).to(self.device).eval()
