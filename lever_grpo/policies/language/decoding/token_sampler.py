"""Choosing each next token from its logits, and deciding when a row has ended."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from lever_grpo.config.language import Decoding
from lever_grpo.core.rollouts import Rollout
from lever_grpo.models.tuning import DeviceTuning
from lever_grpo.rendering.renderer import Renderer

_BLOCK = 256  # tokens whose probabilities are added up before any single one is looked at
_USUAL_NUCLEUS = 1024  # tokens


def plain_decoding(min_tokens: int, max_tokens: int, stop: str = "") -> Decoding:
    """Return decoding settings with these lengths, and no temperature, top-p or penalties."""
    return Decoding(
        temperature=1,
        top_p=1,
        min_new_tokens=min_tokens,
        max_new_tokens=max_tokens,
        presence_penalty=0,
        frequency_penalty=0,
        stop=[stop] if stop else [],
        batch_size=None,
    )


class TokenSampler:
    """Turns each decoding step's logits into tokens for a batch of rows, and collects them.

    `uniforms` is [rows, limit], the random numbers in 0..1 to sample with, or None to be greedy.
    """

    def __init__(
        self,
        settings: Decoding,
        renderer: Renderer,
        rows: int,
        uniforms: Tensor | None,
        tuning: DeviceTuning,
        device: torch.device,
    ) -> None:
        self.settings, self.renderer, self.tuning = settings, renderer, tuning
        self.limit = settings.max_new_tokens
        self.uniforms = None if uniforms is None else uniforms.to(device)
        self.rows = list(range(rows))  # those that are still computed
        self.row_indices = torch.arange(rows, device=device)  # the same, on the device
        self.tokens = torch.zeros(rows, self.limit, dtype=torch.long, device=device)
        self.log_probs = torch.zeros(rows, self.limit, device=device)
        is_processed = uniforms is not None and settings.changes_probabilities
        # The log-probs that the tokens were drawn with, where those are not the policy's.
        self.drawn_log_probs = self.log_probs.clone() if is_processed else self.log_probs
        self.step = 0
        self.lengths: dict[int, int] = {}  # of the rows that have ended
        self._end_ids = torch.tensor(renderer.end_ids, device=device)
        self._placeholders = self._end_ids.new_tensor(renderer.placeholder_ids)
        self._checked = 0  # steps in which ends have been looked for
        # A token has at least one byte, so this many of them can hold any stop string.
        self._lookback = max((len(stop.encode()) for stop in settings.stop), default=0)

    @property
    def newest(self) -> Tensor:
        """The latest token of each of `rows`."""
        return self.tokens[self.row_indices, self.step - 1]

    def choose(self, logits: Tensor) -> bool:
        """Add a token to each of `rows` from [rows, vocabulary], and return whether any goes on."""
        self.add_tokens(logits.float())
        if self.step % self.tuning.steps_between_checks == 0 or self.step == self.limit:
            self._drop_finished()
        return self.step < self.limit and bool(self.rows)

    def add_tokens(self, logits: Tensor) -> None:
        """Pick each row's next token and note its log-prob, without waiting for the device."""
        processed, rows = self._process_logits(logits), self.row_indices
        if self.uniforms is None:
            tokens = processed.argmax(-1)
        else:
            probabilities = self._scaled(processed).softmax(-1)
            tokens, chances = self._draw(probabilities, self.uniforms[rows, self.step])
            self.drawn_log_probs[rows, self.step] = chances.log()
        log_probs = self._scaled(logits).log_softmax(-1)
        self.tokens[rows, self.step] = tokens
        self.log_probs[rows, self.step] = log_probs.gather(-1, tokens[:, None])[:, 0]
        self.step += 1

    def rollouts(self, weights_version: int | None = None) -> list[Rollout]:
        """Return each row's tokens and their log-probs, up to where the row ended."""
        rollouts = []
        columns = self.tokens, self.drawn_log_probs, self.log_probs
        written = (values[:, : self.step].tolist() for values in columns)
        for row, values in enumerate(zip(*written, strict=True)):
            tokens, drawn, own = (tuple(x[: self.lengths.get(row, self.limit)]) for x in values)
            sampled = tokens, row not in self.lengths, drawn
            rollouts.append(
                Rollout(*sampled, weights_version=weights_version, policy_log_probs=own)
            )
        return rollouts

    def tokens_of(self, rows: Iterable[int]) -> dict[int, list[int]]:
        """Return what each of these rows has written."""
        return {row: self.tokens[row, : self.lengths.get(row, self.step)].tolist() for row in rows}

    def _scaled(self, logits: Tensor) -> Tensor:
        return logits if self.settings.temperature == 1 else logits / self.settings.temperature

    def _process_logits(self, logits: Tensor) -> Tensor:
        """Apply the penalties, and forbid early end tokens and media placeholders."""
        settings = self.settings
        if settings.presence_penalty or settings.frequency_penalty:
            written = self.tokens[self.row_indices, : self.step]
            counts = torch.zeros_like(logits).scatter_add_(
                1, written, logits.new_ones(written.shape)
            )
            logits = logits - settings.presence_penalty * (counts > 0)
            logits = logits - settings.frequency_penalty * counts
        if self.step < settings.min_new_tokens:
            logits = logits.index_fill(1, self._end_ids, -torch.inf)
        if len(self._placeholders):  # a model's own forward would look for the medium
            logits = logits.index_fill(1, self._placeholders, -torch.inf)
        return logits

    def _draw(self, probabilities: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Sample a token for each row from those that min-p, top-k and top-p leave, in turn.

        Returns the tokens and the probabilities that they were drawn with, both [rows].
        """
        if self.settings.min_p or self.settings.top_k:
            probabilities = self._without_tail(probabilities)
        if (top_p := self.settings.top_p) == 1:
            tokens = _inverse_cdf(probabilities, uniforms)
            return tokens, probabilities.gather(-1, tokens[:, None])[:, 0]
        likeliest = None
        if not self.tuning.is_gpu:  # a CPU sorts slowly, and can look at a result without waiting
            likeliest = probabilities.topk(min(_USUAL_NUCLEUS, probabilities.shape[1]))
        if likeliest is None or likeliest.values.sum(-1).min() < top_p:
            likeliest = probabilities.topk(probabilities.shape[1])
        ranked, order = likeliest
        nucleus = ranked.where(ranked.cumsum(-1) - ranked < top_p, 0)
        ranks = _inverse_cdf(nucleus, uniforms)[:, None]
        return order.gather(-1, ranks)[:, 0], nucleus.gather(-1, ranks)[:, 0] / nucleus.sum(-1)

    def _without_tail(self, probabilities: Tensor) -> Tensor:
        """Apply min-p and top-k to [rows, vocabulary], and scale each row back to a sum of 1."""
        likeliest = probabilities.topk(min(self.settings.top_k or 1, probabilities.shape[1])).values
        least = self.settings.min_p * likeliest[:, :1]
        if self.settings.top_k:
            least = least.maximum(likeliest[:, -1:])
        kept = probabilities.where(probabilities >= least, 0)
        return kept / kept.sum(-1, keepdim=True)

    def _drop_finished(self) -> None:
        """Note the rows that have ended, and stop computing them once there are enough."""
        start = max(self._checked - self._lookback, 0)
        recent = self.tokens[self.row_indices, start : self.step].tolist()
        for row, tokens in zip(self.rows, recent, strict=True):
            new_lengths = () if row in self.lengths else range(self._checked + 1, self.step + 1)
            if length := next((n for n in new_lengths if self._ends(tokens[: n - start])), None):
                self.lengths[row] = length
        self._checked = self.step
        going = [row for row in self.rows if row not in self.lengths]
        if len(going) < (1 - self.tuning.finished_share) * len(self.rows):
            self.rows, self.row_indices = going, self.row_indices.new_tensor(going)

    def _ends(self, tokens: list[int]) -> bool:
        """Say whether these tokens finish with an end token or a stop string."""
        return tokens[-1] in self.renderer.end_ids or any(
            stop in self.renderer.decode_completion(tokens[-len(stop.encode()) - 1 :])
            for stop in self.settings.stop
        )


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw an index from each row of [rows, choices], in proportion, with one uniform for each.

    It finds a block of choices first, and then the choice within it. That spares a running sum over
    the whole vocabulary, which has to be in float64.
    """
    padding = -weights.shape[1] % _BLOCK
    blocks = (F.pad(weights, (0, padding)) if padding else weights).unflatten(1, (-1, _BLOCK))
    block, within = _search(blocks.sum(-1), uniforms[:, None])
    chosen, _ = _search(blocks.take_along_dim(block[..., None], dim=1)[:, 0], within)
    return (block * _BLOCK + chosen)[:, 0]


def _search(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Find the entry in which each row's running sum passes a share of its total, [rows, 1].

    How far into that entry it does so comes back too, as a share below 1.
    """
    running = weights.double().cumsum(-1)
    point = shares * running[:, -1:]
    index = torch.searchsorted(running, point, right=True).clamp(max=weights.shape[1] - 1)
    into = 1 - (running.gather(-1, index) - point) / weights.gather(-1, index)
    return index, into.clamp(0, 1 - 1e-12)
