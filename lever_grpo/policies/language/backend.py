"""What the two ways to run a language model have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lever_grpo.models.precision import Precision, autocast
from lever_grpo.policies.language.head import Head, TokenLogprobs
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Completions, Rendered


class Backend(ABC):
    """A way to run the model: `PackedBackend` is the fast path, and `HFBackend` the plain one."""

    batches_media: bool  # whether prompts with media can share a pass
    chunks_head: bool  # whether logits are computed a chunk at a time, and not all at once
    shares_prompts: bool  # whether a prompt is computed once for all of its completions

    def __init__(self, head: Head, renderer: Renderer, precision: Precision) -> None:
        self.model = head.model
        self.head = head
        self.renderer = renderer
        self.precision = precision
        self.compiled_layers: list[nn.Module] = []  # those that a policy's passes run compiled

    def compute_logprobs(
        self,
        prompts: Sequence[Rendered],
        completions: Completions,
        temperature: float,
        one_pass: bool = False,
        wanted: Tensor | None = None,
    ) -> TokenLogprobs:
        """Return the log-prob and entropy at the tokens of each prompt's completions.

        `wanted` has the indices of some of those tokens, if not all are needed. `one_pass` runs the
        model's layers just once, as sharding needs, even if that means padding.
        """
        targets = torch.tensor([*chain(*chain(*completions))], device=self.model.device)
        with autocast(self.model.device, self.precision.update):
            states = self._predicting_states(prompts, completions, one_pass)
            if wanted is not None and len(wanted) < len(targets):
                wanted = wanted.to(targets.device)
                states = states.index_select(0, wanted)
                targets = targets[wanted]
            of_states = self.head.from_hidden if self.chunks_head else self.head.from_logits
            return of_states(states, targets, temperature)

    @contextmanager
    def unmixed(self) -> Iterator[None]:
        """Compute log-probs in the weights' own precision within the block, for a sharp check."""
        precision = self.precision
        self.precision = Precision(precision.weights, precision.weights)
        try:
            yield
        finally:
            self.precision = precision

    def sampling(self, keep_casts: bool = False) -> AbstractContextManager[Any]:
        """Compute in sampling's precision within the block, though what trains is float32.

        `keep_casts` keeps lowered copies of weights until the block ends, which pays when decoding.
        """
        return autocast(self.model.device, self.precision.weights, keep_casts)

    @abstractmethod
    def _predicting_states(
        self, prompts: Sequence[Rendered], completions: Completions, one_pass: bool
    ) -> Tensor:
        """Return the hidden state that predicts each token, or the logits unless `chunks_head`."""
