"""From hidden states or logits to the log-probs of chosen tokens, a chunk at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_LOGITS_AT_ONCE = {"cpu": 6 * 2**20, "other": 2**26}  # a CPU is fastest within its cache


class TokenScores(NamedTuple):
    log_probs: Tensor  # [tokens]: those of every completion, end to end
    entropy: Tensor


class Head:
    def __init__(self, model: Any, temperature: float, trains_entropy: bool) -> None:
        self.model = model
        self.temperature = temperature
        self.trains_entropy = trains_entropy
        config = model.config.get_text_config()
        at_once = _LOGITS_AT_ONCE["cpu" if model.device.type == "cpu" else "other"]
        self.chunk = max(at_once // config.vocab_size, 1)
        self.cap = getattr(config, "final_logit_softcapping", None)  # Gemma 2
        self.scale = getattr(config, "logit_scale", None) or 1  # Cohere
        self.scale /= getattr(config, "logits_scaling", None) or 1  # Granite

    def logits(self, hidden: Tensor) -> Tensor:
        """What the model's own forward would give."""
        logits: Tensor = self.model.get_output_embeddings()(hidden)
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits

    def score_hidden(self, hidden: Tensor, targets: Tensor) -> TokenScores:
        weights = self.model.get_output_embeddings().parameters()
        if not hidden.requires_grad or self.trains_entropy or any(w.requires_grad for w in weights):
            return self._in_chunks(self._score_states, hidden, targets)
        chunks = zip(hidden.detach().split(self.chunk), targets.split(self.chunk), strict=True)
        parts = [self._score_with_slope(*chunk) for chunk in chunks]
        log_probs, entropy, slope = map(torch.cat, zip(*parts, strict=True))
        return TokenScores(
            log_probs + ((hidden - hidden.detach()).float() * slope).sum(-1), entropy
        )

    def _score_with_slope(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A log-prob depends on its own state alone, so its gradient can be taken at once.

        The logits then need be neither kept nor computed again.
        """
        log_probs, entropy = self._score_states(states.requires_grad_(), targets)
        [slope] = torch.autograd.grad(log_probs.sum(), states)
        return log_probs.detach(), entropy, slope

    def _score_states(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._score(self.logits(states), targets)

    def score_logits(self, logits: Tensor, targets: Tensor) -> TokenScores:
        return self._in_chunks(self._score, logits, targets)

    def _in_chunks(
        self,
        score: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        rows: Tensor,
        targets: Tensor,
    ) -> TokenScores:
        """All chunks but the last are computed again in the backward pass, and so never pile up."""
        *early, last = zip(rows.split(self.chunk), targets.split(self.chunk), strict=True)
        parts = [checkpoint(score, *chunk, use_reentrant=False) for chunk in early] + [score(*last)]
        return TokenScores(*map(torch.cat, zip(*parts, strict=True)))

    def _score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.float() if self.temperature == 1 else logits.float() / self.temperature
        log_probs = logits.log_softmax(-1)  # [tokens, vocabulary]
        spread = log_probs if self.trains_entropy else log_probs.detach()
        return log_probs.gather(-1, targets[:, None])[:, 0], -(spread.softmax(-1) * spread).sum(-1)
