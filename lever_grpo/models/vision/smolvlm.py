"""The SmolVLM family of vision-language models."""

from typing import Any

import torch
from torch import Tensor

from lever_grpo.models.vision.families import Family, Inputs


class SmolVlm(Family):
    """SmolVLM, where an image is cut into square tiles, unless `media.size` fits in one."""

    supports_packing = True

    def set_media_size(self, processor: Any, size: int | None, tiles: bool) -> None:
        if size is None and tiles:
            return
        images = processor.image_processor
        tile = images.max_image_size["longest_edge"]
        images.do_image_splitting = size is not None and size > tile
        if size is not None and size < tile:
            token_side = tile // round(processor.image_seq_len**0.5)  # in pixels
            tile = max(size // token_side, 1) * token_side
            processor.image_seq_len = (tile // token_side) ** 2
        for resizer in (images, processor.video_processor):
            resizer.max_image_size = {"longest_edge": tile}
        if size is not None:
            images.size = type(images.size)(longest_edge=max(size, tile))

    def unservable(self, processor: Any, model_config: Any) -> str | None:
        tile = model_config.vision_config.image_size
        is_whole = processor.image_processor.max_image_size["longest_edge"] == tile
        return None if is_whole else f"vLLM needs whole tiles, so media.size of {tile} or more"

    def split_media(self, inputs: Inputs) -> list[Inputs]:
        """Make each tile or frame an image of its own, since vLLM reads no video for SmolVLM."""
        tiles = zip(inputs["pixel_values"][0], inputs["pixel_attention_mask"][0], strict=True)
        one = {"num_patches": torch.tensor(1)}
        return [
            {"pixel_values": pixels[None], "pixel_attention_mask": mask[None].bool(), **one}
            for pixels, mask in tiles
        ]

    def text_model(self, model: Any) -> Any:
        return model.model.text_model

    def run_tower(self, model: Any, inputs: Inputs) -> Tensor:
        """Run the vision tower, giving states [tiles or frames, patches, width]."""
        tower = model.model.vision_model
        return tower(inputs["pixel_values"][0].to(tower.dtype)).last_hidden_state

    def run_connector(self, model: Any, states: Tensor) -> Tensor:
        return model.model.connector(states).flatten(0, 1)
