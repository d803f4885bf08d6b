"""A frozen text encoder, with its results cached on disk."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lever_grpo import console, pretrained
from lever_grpo.data.cache import DiskCache
from lever_grpo.seeds import digest

_BATCH = 64
_MAX_TOKENS = 512


class TextEncoder:
    def __init__(self, name: str, cache_dir: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.cache = DiskCache(cache_dir, "embeddings")

    def embed(self, texts: Sequence[str]) -> Tensor:
        """[texts, 2, dim]: the mean over tokens at the last layer, and at the middle one.

        The first is the usual sentence embedding, which is mostly about the topic. The second keeps
        more of the wording, and the wording often decides the answer.
        """
        keys = {text: digest(self._identity, text) for text in texts}
        found = self.cache.get(keys.values())
        missing = sorted((text for text, key in keys.items() if key not in found), key=len)
        with console.progress("Embedding", len(missing), quiet_below=4 * _BATCH) as advance:
            for start in range(0, len(missing), _BATCH):
                batch = missing[start : start + _BATCH]
                vectors = zip(batch, self._run(batch), strict=True)
                found |= self.cache.put({keys[text]: vector.tobytes() for text, vector in vectors})
                advance(len(batch))
        flat = np.stack([np.frombuffer(found[keys[text]], dtype=np.float32) for text in texts])
        return torch.from_numpy(flat).unflatten(1, (2, -1))

    @torch.no_grad()
    def _run(self, texts: list[str]) -> np.ndarray:
        tokenizer, model = self._loaded
        limit = min(tokenizer.model_max_length, _MAX_TOKENS)
        inputs = tokenizer(
            texts, padding=True, truncation=True, max_length=limit, return_tensors="pt"
        )
        layers = model(**inputs.to(self.device), output_hidden_states=True).hidden_states
        states = torch.stack(
            [layers[-1], layers[len(layers) // 2]], dim=1
        )  # [texts, 2, tokens, dim]
        mask = inputs["attention_mask"][:, None, :, None]
        return ((states * mask).sum(2) / mask.sum(2)).cpu().numpy()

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
