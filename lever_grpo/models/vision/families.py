"""The parts of a vision-language model, and the interface to what differs between families."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from lever_grpo.data.clips import Footage
from lever_grpo.errors import UserError

Part = Literal["llm", "mlp", "vision"]  # the language model, the connector, the vision tower
Inputs = dict[str, Tensor]  # the processor's output for one medium
Positions = list[tuple[int, ...]]  # for each token, its position id on each rotary axis
_CONNECTOR = re.compile(r"(^|\.)(connector|\w*merger\w*|\w*projector)(\.|$)")
_TOWER = re.compile(r"(^|\.)(visual|vision_\w+)(\.|$)")


def part_of(name: str) -> Part:
    """Return the part of a vision-language model that a named parameter or module belongs to.

    The connector is matched first, since Qwen's lies inside its vision tower.
    """
    return "mlp" if _CONNECTOR.search(name) else "vision" if _TOWER.search(name) else "llm"


class Family:
    """The default family, whose models run through their own `forward` on the HF backend."""

    supports_packing = False  # whether the packed backend can run the model's parts separately
    is_served = False  # whether vLLM samples, which takes only what the processor itself gives
    min_frames = 1  # the fewest frames of a clip that the processor accepts

    def set_media_size(self, processor: Any, size: int | None, tiles: bool) -> None:
        """Apply `media.size` and `media.tiles` to a `transformers` processor.

        The processor is changed in place, so that its exported copy resizes as training did.
        """
        if size is not None:
            raise UserError(f"media.size can't be set for {type(processor).__name__}. Use null.")

    def seen_size(self, processor: Any, inputs: Inputs) -> tuple[int, int]:
        """Return a medium's width and height in pixels, after the processor has resized it."""
        height, width = next(inputs[name] for name in inputs if "pixel_values" in name).shape[-2:]
        return width, height

    def replaced_text(self, processor: Any, kind: str) -> str:
        """Return the text in a prompt that the processor replaces with an image or a video."""
        return str(getattr(processor, f"{kind}_token"))

    def timestamp_lengths(self, processor: Any, seconds: Sequence[float]) -> tuple[int, ...]:
        """Return the length of each timestamp written for frames at these times, if those vary.

        Clips of one shape have equally many tokens only if these are equal too.
        """
        return ()

    def with_frame_times(self, processor: Any, inputs: Inputs, clips: Sequence[Footage]) -> Inputs:
        """Return the processor's output for these clips, with any times that it has lost."""
        return inputs

    def adapt(self, model: Any) -> None:
        """Make a model take what `with_frame_times` gives."""

    def unservable(self, processor: Any, model_config: Any) -> str | None:
        """Say why vLLM can't be given this processor's output, or return None if it can."""
        return "it knows those of Qwen's vision models and of SmolVLM"

    def split_media(self, inputs: Inputs) -> list[Inputs]:
        """Divide a prompt's media inputs as vLLM takes them: one for each run of placeholders."""
        raise NotImplementedError

    def text_model(self, model: Any) -> Any:
        """Return the model's text decoder, without its output head."""
        raise NotImplementedError

    def run_tower(self, model: Any, inputs: Inputs) -> Tensor:
        """Run the vision tower on one medium, and return the states that the connector takes."""
        raise NotImplementedError

    def run_connector(self, model: Any, states: Tensor) -> Tensor:
        """Run the connector on tower states, giving features [placeholders, ..., hidden]."""
        raise NotImplementedError

    def positions(self, model: Any, tokens: Tensor, inputs: list[Inputs]) -> Positions:
        """Return the position ids of a prompt [tokens] whose placeholders are expanded."""
        return [(position,) for position in range(len(tokens))]

    def text_inputs(self, embedded: Tensor, features: Tensor, is_media: Tensor) -> dict[str, Any]:
        """Return the text model's arguments, with media features in place of their placeholders.

        `embedded` is the tokens' embeddings, [1, row, hidden]. `features` has a row of the
        connector's output for each token, which counts only where `is_media`, [1, row], is true.
        """
        return {"inputs_embeds": features.where(is_media[..., None], embedded)}
