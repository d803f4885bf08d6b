"""A prompt's images or clip, as vLLM's token route takes them.

The server gets the pixels and the expanded tokens that our own processor made for the trainer. So
it decodes, resizes and tokenises nothing, and sees exactly what the trainer sees.
"""

import base64
import hashlib
from itertools import groupby

import msgpack
import torch
from torch import Tensor

from lever_grpo.engine.vllm.client import Json
from lever_grpo.models.vision.families import Inputs
from lever_grpo.rendering.context import model_inputs
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Rendered

_RAW_BYTES = 3  # vLLM's msgpack extension type for a tensor's memory


def prompt_fields(prompt: Rendered, renderer: Renderer, dtype: torch.dtype, salt: str) -> Json:
    """Return a request's `token_ids`, and its `features` if the prompt has media.

    `salt` goes into the media's hashes, so that the server does not reuse what a vision tower with
    other weights has made of them.
    """
    if not prompt.media:
        return {"token_ids": list(prompt.tokens)}
    assert renderer.processor is not None
    inputs = model_inputs(prompt, renderer.processor)
    tokens = inputs["input_ids"][0].tolist()
    items = renderer.processor.family.split_media(inputs)
    features: Json = {"mm_hashes": {}, "mm_placeholders": {}, "kwargs_data": {}}
    for item, span in zip(items, _placeholder_spans(tokens, renderer), strict=True):
        packed = msgpack.packb({name: _field(name, item, dtype) for name in item})
        values = hashlib.sha256(salt.encode() + packed).hexdigest(), span, _base64(packed)
        modality = "video" if "pixel_values_videos" in item else "image"
        for by_modality, value in zip(features.values(), values, strict=True):
            by_modality.setdefault(modality, []).append(value)
    return {"token_ids": tokens, "features": features}


def _placeholder_spans(tokens: list[int], renderer: Renderer) -> list[Json]:
    """Return the offset and the length of each unbroken run of placeholders."""
    runs = groupby(range(len(tokens)), lambda i: tokens[i] in renderer.placeholder_ids)
    spans = [list(positions) for is_placeholder, positions in runs if is_placeholder]
    return [{"offset": span[0], "length": len(span)} for span in spans]


def _field(name: str, item: Inputs, dtype: torch.dtype) -> Json:
    """Describe one input of a medium, and how it is batched: pixels end to end, others stacked."""
    tensor = item[name].to(dtype) if name.startswith("pixel_values") else item[name]
    if name.startswith("pixel"):
        return {"data": _tensor(tensor), "field": ["flat", {"slices": [[0, len(tensor), None]]}]}
    return {"data": _tensor(tensor), "field": ["batched", {"keep_on_cpu": True}]}


def _tensor(tensor: Tensor) -> list[object]:
    memory = tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return [dtype, list(tensor.shape), msgpack.ExtType(_RAW_BYTES, memory)]


def _base64(packed: bytes) -> str:
    return base64.b64encode(packed).decode()
