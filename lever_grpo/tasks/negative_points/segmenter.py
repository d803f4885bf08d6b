"""The frozen SAM2 that turns the policy's marks into masks."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lever_grpo.config.media import Segmenter
from lever_grpo.data.memory import MemoryCache
from lever_grpo.data.pictures import Picture
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.models.onednn_linear import use_onednn
from lever_grpo.tasks.negative_points.answers import Marks


class _ImageEmbedding(NamedTuple):
    """The output of SAM2's image encoder for one image, in host memory."""

    levels: list[Tensor]  # a feature map [1, channels, height, width] for each resolution
    size: tuple[int, int]  # the original image's width and height

    def nbytes(self) -> int:
        """Return the memory that the feature maps take."""
        return sum(level.nbytes for level in self.levels)


class Sam2:
    """A frozen SAM2 that caches image embeddings, so a mask costs one pass of its small decoder."""

    def __init__(self, settings: Segmenter, cache_gb: float, device: torch.device) -> None:
        self.settings = settings
        self.device = device
        self.cache = MemoryCache(self._embed, _ImageEmbedding.nbytes, cache_gb)

    @torch.no_grad()
    def mask(self, picture: Picture, marks: Marks) -> np.ndarray:
        """Return the mask that the marks select, as booleans [height, width]."""
        # A picture may ask for its mask within the policy's pass, and so under its autocast.
        with torch.autocast(self.device.type, enabled=False):
            return self._mask(picture, marks)

    def _mask(self, picture: Picture, marks: Marks) -> np.ndarray:
        embedding, side = self.cache[picture], self.settings.size
        prompts = {"input_boxes": side * torch.tensor([[marks.box]])}
        if points := marks.points + marks.negatives:
            prompts["input_points"] = side * torch.tensor([[points]])
            is_positive = torch.arange(len(points)) < len(marks.points)
            prompts["input_labels"] = is_positive.int()[None, None]
        logits = self._model(
            image_embeddings=[level.to(self.device) for level in embedding.levels],
            multimask_output=False,
            **{name: value.to(self.device) for name, value in prompts.items()},
        ).pred_masks[0]
        return (
            (F.interpolate(logits, embedding.size[::-1], mode="bilinear")[0, 0] > 0).cpu().numpy()
        )

    def _embed(self, picture: Picture) -> _ImageEmbedding:
        """Run the image encoder on a picture, resized to `segmenter.size`."""
        image, side = picture.load(), self.settings.size
        pixels = self._processor(image, size={"height": side, "width": side}, return_tensors="pt")
        levels = self._model.get_image_embeddings(pixels.pixel_values.to(self.device))
        return _ImageEmbedding([level.cpu() for level in levels], image.size)

    @cached_property
    def _processor(self) -> Any:
        return pretrained.load("Sam2ImageProcessor", self.settings.name)

    @cached_property
    def _model(self) -> Any:
        """The SAM2 model, loaded on first use and set up for images of `segmenter.size`."""
        name, side = self.settings.name, self.settings.size
        with (
            pretrained.silence_warnings()
        ):  # the checkpoints are for video, and hold more than this needs
            config = pretrained.load("Sam2Config", name)
            config.prompt_encoder_config.image_size = side
            config.vision_config.backbone_feature_sizes = [[side // n] * 2 for n in (4, 8, 16)]
            model, loading_info = pretrained.load(
                "Sam2Model", name, config=config, dtype=torch.float32, output_loading_info=True
            )
        if loading_info["missing_keys"]:
            raise UserError(f"segmenter.name={name} is not a SAM2 model.")
        use_onednn(model.to(self.device))
        return model.eval()
