"""From hidden states to the log-probs of given tokens, with no logits kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lever_grpo.models.tuning import DeviceTuning


class TokenLogprobs(NamedTuple):
    """The log-prob and the entropy at each token of some completions, which lie end to end."""

    log_probs: Tensor  # [tokens]
    entropy: Tensor


class Head:
    """A model's output layer and softmax, run on a chunk of tokens at a time."""

    def __init__(self, model: Any, tuning: DeviceTuning, trains_entropy: bool) -> None:
        self.model, self.tuning, self.trains_entropy = model, tuning, trains_entropy
        config = model.config.get_text_config()
        self.chunk = max(tuning.logits_at_once // config.vocab_size, 1)
        self.cap = getattr(config, "final_logit_softcapping", None)  # Gemma 2
        self.scale = getattr(config, "logit_scale", None) or 1  # Cohere
        self.scale /= getattr(config, "logits_scaling", None) or 1  # Granite

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits that the model's own forward would give, [tokens, vocabulary]."""
        logits: Tensor = self.model.get_output_embeddings()(hidden)
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits

    def from_hidden(self, hidden: Tensor, targets: Tensor, temperature: float) -> TokenLogprobs:
        """Return the log-probs of `targets`, [tokens], from the states that predict them."""
        layer = self.model.get_output_embeddings()
        weights = [weight for weight in layer.parameters() if weight.requires_grad]
        return self._apply(self.logits, hidden, targets, temperature, weights)

    def from_logits(self, logits: Tensor, targets: Tensor, temperature: float) -> TokenLogprobs:
        """Return the log-probs of `targets`, [tokens], from their logits, [tokens, vocabulary]."""
        return self._apply(torch.clone, logits, targets, temperature, [])

    def _apply(
        self,
        to_logits: Callable[[Tensor], Tensor],
        states: Tensor,
        targets: Tensor,
        temperature: float,
        weights: list[Tensor],
    ) -> TokenLogprobs:
        def scaled_logits(chunk: Tensor) -> Tensor:
            logits = to_logits(chunk).float()
            return logits if temperature == 1 else logits / temperature

        # A log-prob depends on its own state alone. If nothing else needs a gradient, that one is
        # taken at once, and the logits need not be computed again in the backward pass.
        at_once = torch.is_grad_enabled() and not (weights or self.trains_entropy)
        arguments = scaled_logits, self.chunk, at_once and states.requires_grad, states, targets
        log_probs, entropy = _ChunkedLogprobs.apply(*arguments, *weights)
        return TokenLogprobs(log_probs, entropy if self.trains_entropy else entropy.detach())


class _ChunkedLogprobs(torch.autograd.Function):
    """Log-probs and entropy by chunks, written into tensors that were allocated beforehand.

    Small results between the chunks' large temporaries would keep a CPU's heap from reusing them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        to_logits: Callable[[Tensor], Tensor],
        size: int,
        grad_at_once: bool,
        states: Tensor,
        targets: Tensor,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        log_probs, entropy = (
            targets.new_empty(len(targets), dtype=torch.float32) for _ in range(2)
        )
        grad = torch.empty_like(states) if grad_at_once else None

        def fill(span: slice) -> None:
            # A caller's hooks on saved tensors are for the pass's graph, and not this brief one.
            with (
                torch.set_grad_enabled(grad_at_once),
                saved_tensors_hooks(torch.detach, torch.detach),
            ):
                logits = to_logits(chunk := states[span].detach().requires_grad_(grad_at_once))
            log_probs[span], entropy[span], probabilities = _softmax_terms(logits, targets[span])
            if grad is not None:  # d log p(target) / d logits is one-hot less the probabilities
                at_target = targets[span, None]
                probabilities.scatter_(1, at_target, probabilities.gather(1, at_target) - 1)
                grad[span] = -torch.autograd.grad(logits, chunk, probabilities)[0]

        ctx.spans = [slice(start, start + size) for start in range(0, len(targets), size)]
        for span in ctx.spans:
            fill(span)
        device = states.device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.to_logits, ctx.grad_at_once, ctx.weights = to_logits, grad_at_once, weights
        ctx.save_for_backward(states if grad is None else grad, targets)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, of_log_probs: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        saved, targets = ctx.saved_tensors
        if ctx.grad_at_once:
            return None, None, None, (saved * of_log_probs[:, None]).to(saved.dtype), None
        of_states, of_weights = torch.empty_like(saved), list(map(torch.zeros_like, ctx.weights))

        def add(span: slice) -> None:
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                logits = ctx.to_logits(chunk := saved[span].detach().requires_grad_())
                terms = _softmax_terms(logits, targets[span])[:2]
            incoming = of_log_probs[span], of_entropy[span]
            of_states[span], *parts = torch.autograd.grad(terms, [chunk, *ctx.weights], incoming)
            for total, part in zip(of_weights, parts, strict=True):
                total += part

        for span in ctx.spans:
            add(span)
        return None, None, None, of_states, None, *of_weights


def _softmax_terms(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the targets' log-probs and the entropy, [tokens], and all of the probabilities."""
    log_probs, probabilities = logits.log_softmax(-1), logits.softmax(-1)
    entropy = -(probabilities * log_probs).sum(-1)
    return log_probs.gather(-1, targets[:, None])[:, 0], entropy, probabilities
