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
_BATCH_SIZE = 64
_MAX_TOKENS = 512


class TextEncoder:
    """A frozen pretrained model that embeds texts. It loads only if the disk cache lacks one."""

    # Whether a CLIP model's first view is its pooled output. Runs on text alone have stored
    # embeddings that are means over tokens, and must get the same ones again.
    uses_clip_pooler = False

    def __init__(self, name: str, cache_dir: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.cache = DiskCache(cache_dir, "embeddings")

    def embed_rows(self, rows: Sequence[Row]) -> Tensor:
        """Embed the rows' inputs as features, [rows, views, dim], each view of unit length."""
        return F.normalize(self.embed([row.input for row in rows]), dim=-1)

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Embed texts as two views, [texts, 2, dim]: the token mean at the last and middle layers.

        The first is the usual sentence embedding, which is mostly about the topic. The second keeps
        more of the wording, and the wording often decides the answer.
        """
        identity = [self._identity, *["pooled"] * self.uses_clip_pooler]
        keys = {text: digest(*identity, text) for text in sorted(texts, key=len)}
        return embed_with_cache(self.cache, keys, self._embed_batch, texts)

    @torch.no_grad()
    def _embed_batch(self, texts: list[str]) -> np.ndarray:
        """Run the model on one batch of texts, with no cache, and return [texts, 2, dim]."""
        tokenizer, model = self._tokenizer_and_model
        options = {"padding": True, "truncation": True, "return_tensors": "pt"}
        max_length = min(tokenizer.model_max_length, _MAX_TOKENS)
        inputs = tokenizer(texts, max_length=max_length, **options)
        output = model(**inputs.to(self.device), output_hidden_states=True)
        layers, mask = output.hidden_states, inputs["attention_mask"][..., None]
        # CLIP summarises a text at its end token. Its first token's state is a large constant.
        if is_clip := self.uses_clip_pooler and model.config.model_type == "clip_text_model":
            mask[:, 0] = 0
        last, middle = ((layers[i] * mask).sum(1) / mask.sum(1) for i in (-1, len(layers) // 2))
        return torch.stack([output.pooler_output if is_clip else last, middle], 1).cpu().numpy()

    @cached_property
    def _identity(self) -> str:
        return pretrained.identity(self.name)

    @cached_property
    def _tokenizer_and_model(self) -> tuple[Any, Any]:
        model = pretrained.load("AutoModel", self.name, dtype=torch.float32)
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        tokenizer = pretrained.load("AutoTokenizer", self.name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        return tokenizer, getattr(model, "text_model", model).to(self.device).eval()


def embed_with_cache(
    cache: DiskCache,
    keys: Mapping[Item, str],
    embed_batch: Callable[[list[Item]], np.ndarray],
    items: Sequence[Item],
) -> Tensor:
    """Return the items' embeddings, [items, 2, dim], computing and storing those not cached.

    `keys` maps each item to its cache key. Missing items go to `embed_batch` in the order of
    `keys`.
    """
    cached = cache.get(keys.values())
    missing = [item for item, key in keys.items() if key not in cached]
    with console.progress("Embedding", len(missing), quiet_below=4 * _BATCH_SIZE) as advance:
        for start in range(0, len(missing), _BATCH_SIZE):
            batch = missing[start : start + _BATCH_SIZE]
            vectors = zip(batch, embed_batch(batch), strict=True)
            cached |= cache.put({keys[item]: vector.tobytes() for item, vector in vectors})
            advance(len(batch))
    flat = np.stack([np.frombuffer(cached[keys[item]], dtype=np.float32) for item in items])
    return torch.from_numpy(flat).unflatten(1, (2, -1))
