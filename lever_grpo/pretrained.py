"""Loading Hugging Face models and tokenizers, by name or from a folder."""

from pathlib import Path
from typing import Any

import torch

from lever_grpo.errors import UserError
from lever_grpo.seeds import digest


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
