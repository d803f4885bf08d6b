"""Loading, inspecting and greedily decoding Hugging Face models, from the Hub or a folder."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lever_grpo.errors import UserError
from lever_grpo.models.fingerprint import hash_folder

# `generate` needs values for these. Any other setting can be None.
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}


def load(auto_class: str, name: str, **options: Any) -> Any:
    """Return `transformers.<auto_class>.from_pretrained(name)`, or raise a short `UserError`.

    Remote code is not trusted unless `options` says so.
    """
    import transformers  # slow, and a run on Lever-Plus files never needs it

    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, auto_class).from_pretrained(
            name, **{"trust_remote_code": False, **options}
        )
    except (OSError, ValueError) as error:
        raise _load_error(name, error) from None


@contextlib.contextmanager
def silence_warnings() -> Iterator[None]:
    """Silence the log messages of `transformers`, except errors, inside the block."""
    from transformers import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def identity(name: str) -> str:
    """Return a string that identifies the model's weights, for use in cache keys.

    For a folder, it is a hash of the files' content. For a model of the Hub, it is the name and
    the commit.
    """
    from transformers.utils import cached_file

    if Path(name).is_dir():
        return hash_folder(Path(name))
    try:
        snapshot = Path(str(cached_file(name, "config.json"))).parent.name
    except (OSError, ValueError) as error:
        raise _load_error(name, error) from None
    return f"{name}@{snapshot}"


def _load_error(name: str, error: Exception) -> UserError:
    return UserError(f"Can't load the model {name}: {str(error).splitlines()[0]}")


def eos_token_ids(name: str, config: Any) -> list[int]:
    """Return the end-of-sequence token ids of the model's config and of its generation config."""
    from transformers import GenerationConfig

    eos = [getattr(config.get_text_config(), "eos_token_id", None)]
    with contextlib.suppress(OSError):  # a model need not have a generation config
        eos.append(GenerationConfig.from_pretrained(name).eos_token_id)
    return [i for ids in eos for i in (ids if isinstance(ids, list) else [ids]) if i is not None]


def has_full_attention(model: Any) -> bool:
    """Return whether every layer attends to all earlier tokens: no sliding window or recurrence."""
    config = model.config.get_text_config()
    if layer_types := getattr(config, "layer_types", None):
        return set(layer_types) == {"full_attention"}
    return not getattr(config, "sliding_window", None)


def pad_left(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Pad token sequences on the left, and return the ids and attention mask, [rows, longest].

    The mask comes from the lengths, so any pad id will do.
    """
    width = max(map(len, rows))
    ids = [[0] * (width - len(row)) + list(row) for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def generate_greedily(
    model: Any, ids: Tensor, mask: Tensor, max_tokens: int, eos: Sequence[int] = (), **kwargs: Any
) -> Tensor:
    """Run `model.generate` greedily, and return only the new tokens, [rows, new tokens].

    `ids` and `mask` are [rows, prompt tokens], padded on the left. None of the checkpoint's own
    generation settings applies, so a row ends early only at one of the `eos` ids.
    """
    # `generate` fills the gaps of a `GenerationConfig` from the checkpoint's. Keyword arguments
    # override it even when they are None, so each setting that it holds is unset that way.
    settings = dict.fromkeys(model.generation_config.to_diff_dict()) | _GREEDY
    settings |= {"max_new_tokens": max_tokens, "eos_token_id": list(eos) or None, "pad_token_id": 0}
    # Without `synced_gpus=False`, FSDP would wait for the other ranks at every token.
    sequences: Tensor = model.generate(
        input_ids=ids, attention_mask=mask, synced_gpus=False, **settings, **kwargs
    )
    return sequences[:, ids.shape[1] :]
