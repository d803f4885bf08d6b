"""Writing a model's present weights in the form that an inference server loads."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

_FILE_BYTES = 2**28  # and so about the most that the host holds of the full weights


def adapter_rank(model: Any) -> int:
    """Return the highest rank in a model's LoRA adapter, or 0 if it has no adapter."""
    settings = getattr(model, "active_peft_config", None)
    return max([settings.r, *settings.rank_pattern.values()]) if settings else 0


def write_for_server(
    model: Any, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, folder: Path
) -> None:
    """Write the model's adapter, or else its full weights in `dtype`, with these values."""
    folder.mkdir()
    if adapter_rank(model):
        adapter = {name: weight.cpu() for name, weight in weights}
        model.save_pretrained(folder, state_dict=adapter, save_embedding_layers=False)
        return
    lowered = ((name, weight.to(dtype).cpu()) for name, weight in weights)
    for number, part in enumerate(_in_parts(lowered)):
        # transformers renames and fuses weights as it loads them, and a server expects the files'.
        as_stored = revert_weight_conversion(model, part)
        tensors = {name: tensor.contiguous() for name, tensor in as_stored.items()}
        save_file(tensors, folder / f"model-{number:05}.safetensors")


def _in_parts(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Collect weights into parts of about `_FILE_BYTES`."""
    part: dict[str, Tensor] = {}
    for name, weight in weights:
        part[name] = weight
        if sum(tensor.nbytes for tensor in part.values()) >= _FILE_BYTES:
            yield part
            part = {}
    if part:
        yield part
