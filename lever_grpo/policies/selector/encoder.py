"""A frozen text encoder, with its results cached on disk."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lever_grpo.core.seeds import digest
from lever_grpo.data.cache import DiskCache
from lever_grpo.data.rows import Row
from lever_grpo.models import pretrained
from lever_grpo.runtime import console

Item = TypeVar("Item")
_BATCH = 64
_MAX_TOKENS = 512


class TextEncoder:
    pools_clip = False  # runs on text alone have stored the means, and must find them again

    def __init__(self, name: str, cache_dir: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.cache = DiskCache(cache_dir, "embeddings")

    def of_rows(self, rows: Sequence[Row]) -> Tensor:
        """[rows, views, dim], each view of unit length."""
        return F.normalize(self.embed([row.input for row in rows]), dim=-1)

    def embed(self, texts: Sequence[str]) -> Tensor:
        """[texts, 2, dim]: the mean over tokens at the last layer, and at the middle one.

        The first is the usual sentence embedding, which is mostly about the topic. The second keeps
        more of the wording, and the wording often decides the answer.
        """
        identity = [self._identity, *["pooled"] * self.pools_clip]
        keys = {text: digest(*identity, text) for text in sorted(texts, key=len)}
        return cached_views(self.cache, keys, self._run, texts)

    @torch.no_grad()
    def _run(self, texts: list[str]) -> np.ndarray:
        tokenizer, model = self._loaded
        limit = min(tokenizer.model_max_length, _MAX_TOKENS)
        inputs = tokenizer(
            texts, padding=True, truncation=True, max_length=limit, return_tensors="pt"
        )
        output = model(**inputs.to(self.device), output_hidden_states=True)
        layers, mask = output.hidden_states, inputs["attention_mask"][..., None]
        # CLIP sums a text up at its end token, and its first token is one large constant.
        if is_clip := self.pools_clip and model.config.model_type == "clip_text_model":
            mask[:, 0] = 0
        last, middle = ((layers[i] * mask).sum(1) / mask.sum(1) for i in (-1, len(layers) // 2))
        return torch.stack([output.pooler_output if is_clip else last, middle], 1).cpu().numpy()

    @cached_property
    def _identity(self) -> str:
        return pretrained.identity(self.name)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        model = pretrained.load("AutoModel", self.name, dtype=torch.float32)
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        tokenizer = pretrained.load("AutoTokenizer", self.name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        return tokenizer, getattr(model, "text_model", model).to(self.device).eval()


def cached_views(
    cache: DiskCache,
    keys: Mapping[Item, str],
    run: Callable[[list[Item]], np.ndarray],
    items: Sequence[Item],
) -> Tensor:
    """[items, 2, dim]. Those that the cache lacks are computed in the order of `keys`."""
    found = cache.get(keys.values())
    missing = [item for item, key in keys.items() if key not in found]
    with console.progress("Embedding", len(missing), quiet_below=4 * _BATCH) as advance:
        for start in range(0, len(missing), _BATCH):
            batch = missing[start : start + _BATCH]
            vectors = zip(batch, run(batch), strict=True)
            found |= cache.put({keys[item]: vector.tobytes() for item, vector in vectors})
            advance(len(batch))
    flat = np.stack([np.frombuffer(found[keys[item]], dtype=np.float32) for item in items])
    return torch.from_numpy(flat).unflatten(1, (2, -1))
