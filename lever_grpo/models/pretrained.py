"""Hugging Face models: loading them by name or from a folder, and running them plainly."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lever_grpo.core.seeds import digest
from lever_grpo.errors import UserError


def load(auto_class: str, name: str, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained`, with a plain message when it can't be had."""
    import transformers  # slow, and a run on Lever-Plus files never needs it

    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, auto_class).from_pretrained(
            name, **{"trust_remote_code": False, **options}
        )
    except (OSError, ValueError) as error:
        raise UserError(f"Can't load the model {name}: {str(error).splitlines()[0]}") from None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    from transformers import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def identity(name: str) -> str:
    """What names these weights in a cache key: a folder's files, or the Hub's commit."""
    from transformers.utils import cached_file

    if Path(name).is_dir():
        files = sorted(file for file in Path(name).iterdir() if file.is_file())
        return digest([(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files])
    try:
        snapshot = Path(str(cached_file(name, "config.json"))).parent.name
    except (OSError, ValueError) as error:
        raise UserError(f"Can't load the model {name}: {str(error).splitlines()[0]}") from None
    return f"{name}@{snapshot}"


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    if setting == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else torch.float32
    dtype: torch.dtype = getattr(torch, setting)
    return dtype


def end_ids(name: str, config: Any) -> list[int]:
    """Every token that ends a reply, by the model's config and its generation config."""
    from transformers import GenerationConfig

    found = [getattr(config.get_text_config(), "eos_token_id", None)]
    with contextlib.suppress(OSError):  # it need not have one
        found.append(GenerationConfig.from_pretrained(name).eos_token_id)
    return [i for ids in found for i in (ids if isinstance(ids, list) else [ids]) if i is not None]


def has_full_attention(model: Any) -> bool:
    """Whether every layer sees all earlier tokens: no sliding windows, no recurrence."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    return kinds == {"full_attention"} if kinds else not getattr(config, "sliding_window", None)


def left_padded(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and their mask, [rows, longest]. The mask comes from lengths, so any pad id will do."""
    width = max(map(len, rows))
    ids = [[0] * (width - len(row)) + list(row) for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def generate_greedily(
    model: Any, ids: Tensor, mask: Tensor, limit: int, ends: Sequence[int] = (), **hooks: Any
) -> Tensor:
    """The new tokens of `model.generate`, with none of the checkpoint's own settings."""
    from transformers import GenerationConfig

    own = model.generation_config
    model.generation_config = GenerationConfig(
        do_sample=False, max_new_tokens=limit, eos_token_id=list(ends) or None, pad_token_id=0
    )
    try:
        # Under FSDP it would otherwise wait for the other ranks at every token.
        written: Tensor = model.generate(
            input_ids=ids, attention_mask=mask, synced_gpus=False, **hooks
        )
        return written[:, ids.shape[1] :]
    finally:
        model.generation_config = own
