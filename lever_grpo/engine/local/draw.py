"""Choosing each row's next token from its logits, without waiting for the device."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lever_grpo.config.language import Decoding
from lever_grpo.engine.local.sequence import Sequence
from lever_grpo.rendering.renderer import Renderer

_BLOCK = 256  # tokens whose probabilities are added up before any single one is looked at
_USUAL_NUCLEUS = 1024  # tokens


class Choices(NamedTuple):
    """How the rows of a batch choose their tokens, for some decoding steps."""

    temperatures: Tensor  # [rows, 1]
    uniforms: Tensor  # [rows, steps], in 0..1, or -1 where a row does not sample
    forced: Tensor  # [rows, steps]: the token to take, or -1
    written: Tensor  # [rows, 1]: the number of tokens so far
    history: Tensor  # [rows, tokens]: those tokens, where penalties need them, and else no columns


class Drawn(NamedTuple):
    """The chosen tokens and their log-probs, each [rows, steps]."""

    tokens: Tensor
    log_probs: Tensor  # as they were drawn
    policy_log_probs: Tensor  # before penalties, top-p and the like

    @classmethod
    def joined(cls, parts: list["Drawn"], dim: int) -> "Drawn":
        """Concatenate the results of several batches, on axis 0, or of several steps, on axis 1."""
        return cls(*(torch.cat(columns, dim) for columns in zip(*parts, strict=True)))


class Draw:
    """Applies the `sampling` settings to logits, and picks the tokens.

    `looks_at_values` lets it spare work that the values show to be needless, as a CPU can.
    """

    def __init__(
        self, settings: Decoding, renderer: Renderer, device: torch.device, looks_at_values: bool
    ) -> None:
        self.settings = settings
        self.device = device
        self.looks_at_values = looks_at_values
        penalises = settings.presence_penalty or settings.frequency_penalty
        self.history_size = settings.max_new_tokens if penalises else 0
        self._end_ids = torch.tensor(renderer.end_ids, device=device)
        self._placeholders = self._end_ids.new_tensor(renderer.placeholder_ids)

    def choices(self, sequences: list[Sequence], steps: int) -> Choices:
        """Return how these sequences choose their next tokens."""
        uniforms = np.full((len(sequences), steps), -1.0)
        forced = np.full((len(sequences), steps), -1)
        history = np.zeros((len(sequences), self.history_size), dtype=int)
        for row, sequence in enumerate(sequences):
            written = len(sequence.tokens)
            if sequence.uniforms is not None:
                upcoming = sequence.uniforms[written : written + steps]
                uniforms[row, : len(upcoming)] = upcoming
            elif sequence.forced:
                tokens = sequence.forced[written : written + steps]
                forced[row, : len(tokens)] = tokens
            if self.history_size and not sequence.forced:
                history[row, :written] = sequence.tokens
        temperatures = np.array([[sequence.temperature] for sequence in sequences], np.float32)
        counts = np.array([[len(sequence.tokens)] for sequence in sequences])
        arrays = temperatures, uniforms, forced, counts, history
        return Choices(*(torch.tensor(array, device=self.device) for array in arrays))

    def __call__(self, logits: Tensor, choices: Choices) -> Drawn:
        """Pick a token for each row of [rows, vocabulary], and move `choices` on by one step."""
        logits = logits.float()
        uniforms = choices.uniforms[:, :1]
        forced = choices.forced[:, :1]
        is_sampled = uniforms >= 0
        processed = self._process_logits(logits, choices)
        tokens = forced
        chances = torch.ones_like(choices.temperatures)
        if not (self.looks_at_values and is_sampled.all()):
            tokens = forced.where(forced >= 0, processed.argmax(-1, keepdim=True))
        if not self.looks_at_values or is_sampled.any():
            probabilities = self._scaled(processed, choices).softmax(-1)
            sampled, chances = self._sample(probabilities, uniforms.clamp(min=0))
            tokens = sampled.where(is_sampled, tokens)
        log_probs = self._scaled(logits, choices).log_softmax(-1).gather(1, tokens)
        self._advance(choices, tokens)
        if self.settings.changes_probabilities:
            return Drawn(tokens, chances.log().where(is_sampled, log_probs), log_probs)
        return Drawn(tokens, log_probs, log_probs)

    def _scaled(self, logits: Tensor, choices: Choices) -> Tensor:
        is_needless = self.looks_at_values and bool((choices.temperatures == 1).all())
        return logits if is_needless else logits / choices.temperatures

    def _advance(self, choices: Choices, tokens: Tensor) -> None:
        if self.history_size:
            choices.history.scatter_(1, choices.written.clamp(max=self.history_size - 1), tokens)
        choices.written.add_(1)
        for by_step in (choices.uniforms, choices.forced):
            by_step.copy_(by_step.roll(-1, dims=1))

    def _process_logits(self, logits: Tensor, choices: Choices) -> Tensor:
        """Apply the penalties, and forbid early end tokens and media placeholders."""
        settings = self.settings
        if self.history_size:
            is_written = torch.arange(self.history_size, device=self.device) < choices.written
            counts = torch.zeros_like(logits).scatter_add_(1, choices.history, is_written.float())
            logits = logits - settings.presence_penalty * (counts > 0)
            logits = logits - settings.frequency_penalty * counts
        if settings.min_new_tokens:
            is_early = choices.written < settings.min_new_tokens
            of_ends = logits[:, self._end_ids].masked_fill(is_early, -torch.inf)
            logits = logits.index_copy(1, self._end_ids, of_ends)
        if len(self._placeholders):  # a model's own forward would look for the medium
            logits = logits.index_fill(1, self._placeholders, -torch.inf)
        return logits

    def _sample(self, probabilities: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Sample a token for each row from those that min-p, top-k and top-p leave, in turn.

        Returns the tokens and the probabilities that they were drawn with, both [rows, 1].
        """
        if self.settings.min_p or self.settings.top_k:
            probabilities = self._without_tail(probabilities)
        top_p = self.settings.top_p
        if top_p == 1:
            tokens = _inverse_cdf(probabilities, uniforms)
            return tokens, probabilities.gather(1, tokens)
        likeliest = None
        if self.looks_at_values:  # a CPU sorts slowly
            likeliest = probabilities.topk(min(_USUAL_NUCLEUS, probabilities.shape[1]))
        if likeliest is None or likeliest.values.sum(-1).min() < top_p:
            likeliest = probabilities.topk(probabilities.shape[1])
        ranked, order = likeliest
        nucleus = ranked.where(ranked.cumsum(-1) - ranked < top_p, 0)
        ranks = _inverse_cdf(nucleus, uniforms)
        return order.gather(1, ranks), nucleus.gather(1, ranks) / nucleus.sum(-1, keepdim=True)

    def _without_tail(self, probabilities: Tensor) -> Tensor:
        """Apply min-p and top-k to [rows, vocabulary], and scale each row back to a sum of 1."""
        likeliest = probabilities.topk(min(self.settings.top_k or 1, probabilities.shape[1])).values
        least = self.settings.min_p * likeliest[:, :1]
        if self.settings.top_k:
            least = least.maximum(likeliest[:, -1:])
        kept = probabilities.where(probabilities >= least, 0)
        return kept / kept.sum(-1, keepdim=True)


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw an index from each row of [rows, choices], in proportion, by uniforms of [rows, 1].

    It finds a block of choices first, and then the choice within it. That spares a running sum over
    the whole vocabulary, which has to be in float64.
    """
    padding = -weights.shape[1] % _BLOCK
    blocks = (F.pad(weights, (0, padding)) if padding else weights).unflatten(1, (-1, _BLOCK))
    block, within = _search(blocks.sum(-1), uniforms)
    in_block = blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK))[:, 0]
    chosen, _ = _search(in_block, within)
    return (block * _BLOCK + chosen).clamp(max=weights.shape[1] - 1)


def _search(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Find the entry in which each row's running sum passes a share of its total, [rows, 1].

    How far into that entry it does so comes back too, as a share below 1.
    """
    running = weights.double().cumsum(-1)
    point = shares * running[:, -1:]
    index = (running <= point).sum(-1, keepdim=True).clamp(max=weights.shape[1] - 1)
    into = 1 - (running.gather(-1, index) - point) / weights.gather(-1, index)
    return index, into.clamp(0, 1 - 1e-12)
