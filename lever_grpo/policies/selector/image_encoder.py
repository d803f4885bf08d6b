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
from lever_grpo.policies.selector.encoder import TextEncoder, cached_views


class PairEncoder(TextEncoder):
    pools_clip = True

    def __init__(self, name: str, image_name: str, cache_dir: str, device: torch.device) -> None:
        super().__init__(name, cache_dir, device)
        self.image_name = image_name

    def of_rows(self, rows: Sequence[Row]) -> Tensor:
        """The text's part and then the image's, of equal length: a cosine is the mean of theirs."""
        identity, pictures = pretrained.identity(self.image_name), [row.media[0] for row in rows]
        keys = {picture: digest(identity, "image", picture.key) for picture in pictures}
        images = F.normalize(cached_views(self.cache, keys, self._look, pictures), dim=-1)
        return F.normalize(torch.cat([super().of_rows(rows), images], dim=-1), dim=-1)

    @torch.no_grad()
    def _look(self, pictures: list[Any]) -> np.ndarray:
        """The pooled output, and the middle layer's mean, which keeps more of the looks."""
        processor, model = self._image_model
        try:
            pixels = [processor(one.load(), return_tensors="pt").pixel_values for one in pictures]
        except ValueError as error:
            raise UserError(f"Can't read an image: {error}.") from None
        output = model(torch.cat(pixels).to(self.device), output_hidden_states=True)
        middle = output.hidden_states[len(output.hidden_states) // 2].mean(1)
        return torch.stack([output.pooler_output, middle], dim=1).cpu().numpy()

    @cached_property
    def _image_model(self) -> tuple[Any, Any]:
        model = pretrained.load("AutoModel", self.image_name, dtype=torch.float32)
        processor = pretrained.load("AutoImageProcessor", self.image_name)
        return processor, getattr(model, "vision_model", model).to(self.device).eval()
