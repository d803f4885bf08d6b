"""From hidden states to the log-probs of given tokens, in float32 and with no logits kept."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lever_grpo.models.float32_linear import Float32Linear
from lever_grpo.models.onednn_linear import OneDnnLinear
from lever_grpo.models.tuning import DeviceTuning

_TILE = 128  # tokens; a GPU's product is fastest for a multiple of it


class TokenLogprobs(NamedTuple):
    """The log-prob and the entropy at each token of some completions, which lie end to end."""

    log_probs: Tensor  # [tokens]
    entropy: Tensor


class Head:
    """A model's output layer and softmax, run on a chunk of tokens at a time."""

    is_compiled = False  # if so, the softmax and its gradient are fused into one kernel

    def __init__(self, model: Any, tuning: DeviceTuning, trains_entropy: bool) -> None:
        self.model = model
        self.tuning = tuning
        self.trains_entropy = trains_entropy
        config = model.config.get_text_config()
        chunk = max(tuning.logits_at_once // config.vocab_size, 1)
        self.chunk = chunk - chunk % _TILE or chunk
        self.cap = getattr(config, "final_logit_softcapping", None)  # Gemma 2
        self.scale = getattr(config, "logit_scale", None) or 1  # Cohere
        self.scale /= getattr(config, "logits_scaling", None) or 1  # Granite

    def logits(self, hidden: Tensor, layer: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Return the logits that the model's own forward would give, [tokens, vocabulary].

        `layer` is another form of its output layer.
        """
        logits: Tensor = (layer or self.model.get_output_embeddings())(hidden)
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits

    def from_hidden(self, hidden: Tensor, targets: Tensor, temperature: float) -> TokenLogprobs:
        """Return the log-probs of `targets`, [tokens], from the states that predict them."""
        layer = self.model.get_output_embeddings()
        weights = list(layer.parameters())
        device = hidden.device.type
        is_half = torch.is_autocast_enabled(device)
        if is_half and type(layer) in (nn.Linear, OneDnnLinear):
            if not self.tuning.is_gpu and layer.weight.dtype == torch.float32:
                with torch.autocast(device, enabled=False):  # a CPU has no faster exact product
                    return self.from_hidden(hidden.float(), targets, temperature)
            layer = Float32Linear(layer, torch.get_autocast_dtype(device))
            weights = [weight for weight in (layer.weight, layer.bias) if weight is not None]
        trained = [weight for weight in weights if weight.requires_grad]
        return self._apply(partial(self.logits, layer=layer), hidden, targets, temperature, trained)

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
        # A log-prob depends on its own state alone. If nothing else needs a gradient, that one is
        # taken at once, and the logits need not be computed again in the backward pass.
        only_states = states.requires_grad and not (weights or self.trains_entropy)
        softmax = _compiled_softmax_terms() if self.is_compiled else _softmax_terms
        work = _Work(
            to_logits,
            partial(softmax, temperature),
            [slice(start, start + self.chunk) for start in range(0, len(targets), self.chunk)],
            grad_at_once=torch.is_grad_enabled() and only_states,
        )
        log_probs, entropy = _ChunkedLogprobs.apply(work, states, targets, *weights)
        return TokenLogprobs(log_probs, entropy if self.trains_entropy else entropy.detach())


class _Work(NamedTuple):
    """How one call of the head is carried out."""

    to_logits: Callable[[Tensor], Tensor]
    softmax_terms: Callable[..., tuple[Tensor, Tensor, Any]]
    chunks: list[slice]
    grad_at_once: bool


class _ChunkedLogprobs(torch.autograd.Function):
    """Log-probs and entropy by chunks, written into tensors that were allocated beforehand.

    Small results between the chunks' large temporaries would keep a CPU's heap from reusing them.
    """

    @staticmethod
    def forward(
        ctx: Any, work: _Work, states: Tensor, targets: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        log_probs = targets.new_empty(len(targets), dtype=torch.float32)
        entropy = torch.empty_like(log_probs)
        grad = torch.empty_like(states) if work.grad_at_once else None

        def fill(span: slice) -> None:
            chunk = states[span].detach().requires_grad_(work.grad_at_once)
            # A caller's hooks on saved tensors are for the pass's graph, and not this brief one.
            keeping = saved_tensors_hooks(torch.detach, torch.detach)
            with torch.set_grad_enabled(work.grad_at_once), keeping:
                logits = work.to_logits(chunk)
            ones = None if grad is None else log_probs.new_ones(len(chunk))
            terms = work.softmax_terms(logits.detach(), targets[span], ones)
            log_probs[span], entropy[span], of_logits = terms
            if grad is not None:
                grad[span] = torch.autograd.grad(logits, chunk, of_logits)[0]

        for span in work.chunks:
            fill(span)
        device = states.device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.work = work
        ctx.weights = weights
        ctx.save_for_backward(states if grad is None else grad, targets)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, of_log_probs: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        saved, targets = ctx.saved_tensors
        work: _Work = ctx.work
        if work.grad_at_once:
            return None, (saved * of_log_probs[:, None]).to(saved.dtype), None
        of_states = torch.empty_like(saved)
        of_weights = [torch.zeros_like(weight, dtype=torch.float32) for weight in ctx.weights]

        def add(span: slice) -> None:
            chunk = saved[span].detach().requires_grad_()
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                logits = work.to_logits(chunk)
            incoming = of_log_probs[span], of_entropy[span]
            of_logits = work.softmax_terms(logits.detach(), targets[span], *incoming)[2]
            of_states[span], *parts = torch.autograd.grad(logits, [chunk, *ctx.weights], of_logits)
            for total, part in zip(of_weights, parts, strict=True):
                total += part

        for span in work.chunks:
            add(span)
        return None, of_states, None, *of_weights


def _softmax_terms(
    temperature: float,
    logits: Tensor,
    targets: Tensor,
    of_log_probs: Tensor | None = None,
    of_entropy: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the targets' log-probs and the entropy, [tokens], from logits, [tokens, vocabulary].

    Given the gradients of those two, or of the first alone, also return that of the logits.
    """
    log_probs = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(
        1
    )
    at_targets = log_probs.gather(1, targets[:, None])[:, 0]
    probabilities = log_probs.softmax(1)
    weighted = log_probs.mul_(probabilities)
    entropy = -weighted.sum(1)
    if of_log_probs is None:
        return at_targets, entropy, None
    # By a logit, log p(target) changes by one-hot - p, and the entropy H by -p (log p + H).
    factor = of_log_probs if of_entropy is None else of_log_probs + of_entropy * entropy
    of_logits = probabilities.mul_(-factor[:, None] / temperature)
    if of_entropy is not None:
        of_logits.addcmul_(weighted, -of_entropy[:, None] / temperature)
    of_logits.scatter_add_(1, targets[:, None], of_log_probs[:, None] / temperature)
    return at_targets, entropy, of_logits.to(logits.dtype)


@cache
def _compiled_softmax_terms() -> Callable[..., Any]:
    return torch.compile(_softmax_terms, dynamic=True)
