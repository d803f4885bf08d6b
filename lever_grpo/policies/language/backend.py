"""What the two ways to run a language model have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from lever_grpo.policies.language.head import Head, TokenLogprobs
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Completions, Rendered


class Backend(ABC):
    """A way to run the model: `PackedBackend` is the fast path, and `HFBackend` the plain one."""

    batches_media: bool  # whether prompts with media can share a pass
    chunks_head: bool  # whether logits are computed a chunk at a time, and not all at once
    shares_prompts: bool  # whether a prompt is computed once for all of its completions

    def __init__(self, head: Head, renderer: Renderer, compute_dtype: torch.dtype) -> None:
        self.model = head.model
        self.head = head
        self.renderer = renderer
        self.compute_dtype = compute_dtype

    @abstractmethod
    def compute_logprobs(
        self,
        prompts: Sequence[Rendered],
        completions: Completions,
        temperature: float,
        one_pass: bool = False,
    ) -> TokenLogprobs:
        """Return the log-prob and entropy at every token of each prompt's completions.

        `one_pass` runs the model's layers just once, as sharding needs, even if that means padding.
        """

    def autocast(self, keep_casts: bool = False) -> AbstractContextManager[Any]:
        """Compute in `compute_dtype` within the block, though the trainable weights are float32.

        `keep_casts` keeps their lowered copies until the block ends, which pays when decoding.
        """
        is_half = self.compute_dtype != torch.float32
        return torch.autocast(self.model.device.type, self.compute_dtype, is_half, keep_casts)
