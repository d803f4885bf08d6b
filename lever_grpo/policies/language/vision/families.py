"""What differs between vision-language models. The fast path knows two families of them."""

import re
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lever_grpo.errors import UserError

Part = Literal["llm", "mlp", "vision"]
Inputs = dict[str, Tensor]  # what the processor gives for one medium
Positions = list[tuple[int, ...]]  # for each token, its place on each axis
_CONNECTOR = re.compile(r"(^|\.)(connector|\w*merger\w*|\w*projector)(\.|$)")
_TOWER = re.compile(r"(^|\.)(visual|vision_\w+)(\.|$)")


def part_of(name: str) -> Part:
    """Of a weight or module. The connector is asked for first, since Qwen's lies in its tower."""
    return "mlp" if _CONNECTOR.search(name) else "vision" if _TOWER.search(name) else "llm"


class Family:
    """Any other model. It runs through its own forward, on the plain path."""

    known = False

    def limit(self, processor: Any, size: int | None) -> None:
        """Set the processor itself, so that the export's copy of it sees as training did."""
        if size is not None:
            raise UserError(f"media.size can't be set for {type(processor).__name__}. Use null.")

    def seen_size(self, processor: Any, inputs: Inputs) -> tuple[int, int]:
        height, width = next(v for k, v in inputs.items() if "pixel_values" in k).shape[-2:]
        return width, height

    def text_model(self, model: Any) -> Any:
        raise NotImplementedError

    def tower(self, model: Any, inputs: Inputs) -> Tensor:
        """All that comes before the connector."""
        raise NotImplementedError

    def connect(self, model: Any, states: Tensor) -> Tensor:
        """From the tower's output to [placeholders, hidden]."""
        raise NotImplementedError

    def positions(self, model: Any, tokens: Tensor, inputs: list[Inputs]) -> Positions:
        return [(place,) for place in range(len(tokens))]


class SmolVlm(Family):
    """An image is one square tile, or is cut into several if `size` is larger than a tile."""

    known = True

    def limit(self, processor: Any, size: int | None) -> None:
        images, tile = processor.image_processor, processor.image_processor.max_image_size
        tile, across = tile["longest_edge"], round(processor.image_seq_len**0.5)
        images.do_image_splitting = size is not None and size > tile
        if size is not None and size < tile:
            step = tile // across
            tile = max(size // step, 1) * step
            processor.image_seq_len = (tile // step) ** 2
        for own in (images, processor.video_processor):
            own.max_image_size = {"longest_edge": tile}
        if images.do_image_splitting or size is not None:
            images.size = type(images.size)(longest_edge=max(size or tile, tile))

    def text_model(self, model: Any) -> Any:
        return model.model.text_model

    def tower(self, model: Any, inputs: Inputs) -> Tensor:
        tower = model.model.vision_model
        states: Tensor = tower(inputs["pixel_values"][0].to(tower.dtype)).last_hidden_state
        return states  # [tiles or frames, patches, width]

    def connect(self, model: Any, states: Tensor) -> Tensor:
        features: Tensor = model.model.connector(states)
        return features.flatten(0, 1)


class QwenVl(Family):
    """Images keep their shape, and a token has a place in time, height and width."""

    known = True

    def limit(self, processor: Any, size: int | None) -> None:
        for own in (processor.image_processor, processor.video_processor) if size else ():
            most = (size or 0) ** 2
            least = min(own.size["shortest_edge"], most // 2)
            own.size = type(own.size)(shortest_edge=least, longest_edge=most)

    def seen_size(self, processor: Any, inputs: Inputs) -> tuple[int, int]:
        _, rows, columns = (self._grid(inputs)[0] * processor.image_processor.patch_size).tolist()
        return columns, rows

    def text_model(self, model: Any) -> Any:
        return model.model.language_model

    def tower(self, model: Any, inputs: Inputs) -> Tensor:
        tower = model.model.visual
        pixels = inputs["pixel_values" if "pixel_values" in inputs else "pixel_values_videos"]
        merger, tower.merger = tower.merger, _Regroup(tower.spatial_merge_size**2)
        try:
            states: Tensor = tower(pixels.to(tower.dtype), self._grid(inputs)).pooler_output
        finally:
            tower.merger = merger
        return states  # [placeholders, patches of each, width]

    def connect(self, model: Any, states: Tensor) -> Tensor:
        features: Tensor = model.model.visual.merger(states.flatten(0, 1))
        return features

    def positions(self, model: Any, tokens: Tensor, inputs: list[Inputs]) -> Positions:
        kinds = (tokens == model.config.image_token_id) + 2 * (
            tokens == model.config.video_token_id
        )
        grids = {
            name: torch.cat([one[name] for one in inputs])
            for name in ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
            if inputs and name in inputs[0]
        }
        places, _ = model.model.get_rope_index(tokens[None], kinds[None], **grids)  # [3, 1, tokens]
        return list(map(tuple, places[:, 0].T.tolist()))

    def _grid(self, inputs: Inputs) -> Tensor:
        return inputs["image_grid_thw" if "image_grid_thw" in inputs else "video_grid_thw"]


class _Regroup(nn.Module):
    """Stands in for Qwen's connector, with one row for each row that it would give."""

    def __init__(self, patches: int) -> None:
        super().__init__()
        self.patches = patches

    def forward(self, states: Tensor) -> Tensor:
        return states.unflatten(0, (-1, self.patches))


def family_of(model_type: str) -> Family:
    return {"smolvlm": SmolVlm, "qwen2_5_vl": QwenVl}.get(model_type, Family)()
