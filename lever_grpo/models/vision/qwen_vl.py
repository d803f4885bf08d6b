"""The Qwen2-VL, Qwen2.5-VL and Qwen3-VL families of vision-language models."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.vision_utils import get_vision_window_index

from lever_grpo.config.media import MAX_FRAMES
from lever_grpo.data.clips import Footage
from lever_grpo.models.vision.families import Family, Inputs, Positions
from lever_grpo.runtime import console

_UNEVEN = 0.25  # seconds by which a pair of frames lies off the even steps
_warn_once = cache(console.warn)


class Qwen2Vl(Family):
    """Qwen2-VL, where images keep their aspect ratio and positions are (time, height, width)."""

    supports_packing = True

    def set_media_size(self, processor: Any, size: int | None, tiles: bool) -> None:
        if not size:
            return
        for resizer in (processor.image_processor, processor.video_processor):
            # Despite their names, Qwen's "edges" are the fewest and most pixels in an image.
            min_pixels = min(resizer.size["shortest_edge"], size**2 // 2)
            resizer.size = type(resizer.size)(shortest_edge=min_pixels, longest_edge=size**2)

    def seen_size(self, processor: Any, inputs: Inputs) -> tuple[int, int]:
        _, height, width = (_grid(inputs)[0] * processor.image_processor.patch_size).tolist()
        return width, height

    def unservable(self, processor: Any, model_config: Any) -> str | None:
        return None

    def split_media(self, inputs: Inputs) -> list[Inputs]:
        if "pixel_values" in inputs:
            return _split_images(inputs["pixel_values"], inputs["image_grid_thw"])
        described = [name for name in ("video_grid_thw", "second_per_grid_ts") if name in inputs]
        sizes = inputs["video_grid_thw"].prod(-1).tolist()
        return [
            {"pixel_values_videos": pixels} | {name: inputs[name][i] for name in described}
            for i, pixels in enumerate(inputs["pixel_values_videos"].split(sizes))
        ]

    def text_model(self, model: Any) -> Any:
        return model.model.language_model

    def run_tower(self, model: Any, inputs: Inputs) -> Tensor:
        """Run the vision tower, giving states [patches, width]."""
        tower = model.model.visual
        pixels = inputs["pixel_values" if "pixel_values" in inputs else "pixel_values_videos"]
        return tower(pixels.to(tower.dtype), _grid(inputs)).last_hidden_state

    def run_connector(self, model: Any, states: Tensor) -> Tensor:
        return model.model.visual.merger(states)

    def positions(self, model: Any, tokens: Tensor, inputs: list[Inputs]) -> Positions:
        config = model.config
        modalities = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
        grids = {
            name: [row for medium in inputs for row in medium[name]]
            if name == "second_per_grid_ts"
            else torch.cat([medium[name] for medium in inputs])
            for name in ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
            if inputs and name in inputs[0]
        }
        position_ids, _ = model.model.get_rope_index(tokens[None], modalities[None], **grids)
        return list(map(tuple, position_ids[:, 0].T.tolist()))  # from [3, 1, tokens]


class Qwen25Vl(Qwen2Vl):
    """Qwen2.5-VL, which differs from Qwen2-VL in that its vision tower attends within windows.

    A pair of frames has its time for a position. The processor gives one interval for a whole clip,
    so for uneven frames `second_per_grid_ts` holds each pair's time instead, as [clips, pairs].
    """

    def with_frame_times(self, processor: Any, inputs: Inputs, clips: Sequence[Footage]) -> Inputs:
        step = processor.video_processor.temporal_patch_size
        times = [torch.tensor(clip.seconds[::step]) - clip.seconds[0] for clip in clips]
        pairs = zip(times, inputs["second_per_grid_ts"], strict=True)
        offsets = ((x - interval * torch.arange(len(x))).abs().max() for x, interval in pairs)
        if max(offsets) < _UNEVEN:
            return inputs
        if self.is_served:
            _warn_once(
                "vLLM takes a clip's frames as evenly spaced, so they lose their real times."
            )
            return inputs
        return inputs | {"second_per_grid_ts": pad_sequence(times, batch_first=True)}

    def adapt(self, model: Any) -> None:
        evenly, rate = model.model.get_rope_index, model.config.vision_config.tokens_per_second

        def get_rope_index(input_ids: Tensor, mm_token_type_ids: Tensor, **inputs: Any) -> Any:
            clips = inputs.get("second_per_grid_ts")
            if clips is None or not any(clip.ndim for clip in clips):
                return evenly(input_ids, mm_token_type_ids, **inputs)
            grids = inputs["video_grid_thw"]  # [clips, 3]
            counts = grids[:, 0].tolist()
            times = [
                x[:n] if x.ndim else x * torch.arange(n) for x, n in zip(clips, counts, strict=True)
            ]
            # With the mean interval, the last pair and all that follows it are placed rightly.
            inputs["second_per_grid_ts"] = [x[-1] / max(len(x) - 1, 1) for x in times]
            positions, deltas = evenly(input_ids, mm_token_type_ids, **inputs)  # [3, rows, tokens]
            is_video = mm_token_type_ids == 2
            sizes = (grids.prod(-1) // model.config.vision_config.spatial_merge_size**2).tolist()
            positions[0][is_video] = torch.cat(
                [
                    span[0] + (rate * x).to(span).repeat_interleave(len(span) // len(x))
                    for span, x in zip(positions[0][is_video].split(sizes), times, strict=True)
                ]
            )
            return positions, deltas

        model.model.get_rope_index = get_rope_index

    def run_tower(self, model: Any, inputs: Inputs) -> Tensor:
        # The tower leaves its states in the order of its attention windows, so undo that.
        tower, states = model.model.visual, super().run_tower(model, inputs)
        merge_size, grid = tower.spatial_merge_size, _grid(inputs)
        order, _ = get_vision_window_index(grid, merge_size, tower.window_size, tower.patch_size)
        return states.unflatten(0, (-1, merge_size**2))[order.argsort()].flatten(0, 1)


class Qwen3Vl(Qwen2Vl):
    """Qwen3-VL, which writes timestamps between a clip's frames, and has deepstack features.

    Those are the states of some of the tower's inner layers, each put through its own merger and
    added to the output of one of the text model's first layers. A `levels` axis holds the tower's
    final output first, and then the deepstack ones.
    """

    min_frames = 2

    def set_media_size(self, processor: Any, size: int | None, tiles: bool) -> None:
        if not size:
            return
        super().set_media_size(processor, size, tiles)
        # The video processor's "edges" count the pixels of a whole clip, so cap each frame instead.
        videos = processor.video_processor
        videos.size = type(videos.size)(
            shortest_edge=videos.size["shortest_edge"], longest_edge=MAX_FRAMES * size**2
        )
        videos.cap_pixels_per_frame = True
        token_side = videos.patch_size * videos.merge_size  # in pixels
        videos.max_video_tokens = max(size**2 // token_side**2, 1)  # for each frame

    def replaced_text(self, processor: Any, kind: str) -> str:
        placeholder = super().replaced_text(processor, kind)
        if kind == "image":
            return placeholder
        # Each pair of frames gets its own start and end tokens, in place of the clip's.
        return f"{processor.vision_start_token}{placeholder}{processor.vision_end_token}"

    def timestamp_lengths(self, processor: Any, seconds: Sequence[float]) -> tuple[int, ...]:
        step = processor.video_processor.temporal_patch_size
        patches = [seconds[start : start + step] for start in range(0, len(seconds), step)]
        return tuple(len(f"{(times[0] + times[-1]) / 2:.1f}") for times in patches)

    def split_media(self, inputs: Inputs) -> list[Inputs]:
        """Make each pair of a clip's frames an image, as the tower and the positions treat it."""
        if "pixel_values" in inputs:
            return super().split_media(inputs)
        clips = _grid(inputs).tolist()
        grids = torch.tensor(
            [[1, height, width] for pairs, height, width in clips for _ in range(pairs)]
        )
        return _split_images(inputs["pixel_values_videos"], grids)

    def run_tower(self, model: Any, inputs: Inputs) -> Tensor:
        """Run the vision tower, giving states [levels, patches, width]."""
        # The tower returns the inner states only after their mergers, which may be in training.
        inner_states: list[Tensor] = []
        with ExitStack() as hooks:
            for merger in model.model.visual.deepstack_merger_list:
                hook = merger.register_forward_pre_hook(lambda _, args: inner_states.extend(args))
                hooks.enter_context(hook)
            final_states = super().run_tower(model, inputs)
        return torch.stack([final_states, *inner_states])

    def run_connector(self, model: Any, states: Tensor) -> Tensor:
        """Run each level's merger on its states, giving features [placeholders, levels, hidden]."""
        tower = model.model.visual
        levels = zip([tower.merger, *tower.deepstack_merger_list], states, strict=True)
        return torch.stack([merger(level) for merger, level in levels], dim=1)

    def text_inputs(self, embedded: Tensor, features: Tensor, is_media: Tensor) -> dict[str, Any]:
        return super().text_inputs(embedded, features[:, :, 0], is_media) | {
            "visual_pos_masks": is_media,
            "deepstack_visual_embeds": list(features[is_media].unbind(1)[1:]),
        }


class Qwen3VlProcessorOnly(Qwen3Vl):
    """Another model with Qwen3-VL's processor, such as Qwen3.5, which runs on the HF backend."""

    supports_packing = False


def _split_images(pixels: Tensor, grids: Tensor) -> list[Inputs]:
    """Divide patches, [patches, values], among images with these grids, [images, 3]."""
    by_image = zip(pixels.split(grids.prod(-1).tolist()), grids, strict=True)
    return [{"pixel_values": patches, "image_grid_thw": grid} for patches, grid in by_image]


def _grid(inputs: Inputs) -> Tensor:
    """Return a medium's number of patches along time, height and width, as [1, 3]."""
    return inputs["image_grid_thw" if "image_grid_thw" in inputs else "video_grid_thw"]
