"""The pointer network, which scores each candidate by its match with a rewritten query.

A candidate has two parts, its text's embedding and its answer's code, and so has the rewritten
query. Every learned change starts at zero, so the untrained network is similarity search. All the
weights act on the query's side, which makes a large pool nearly free.

The names of the layers and buffers are the keys of stored weights, and must not change.

Axes: b queries, k candidates, p parts (text, answer), d embedding, g rollouts, t picks.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TEMPERATURE = 0.1
# Adam moves all weights at one rate, so these output scales set how fast each path learns. The text
# path can memorise the training queries, so it is slowed down, unless there are no answers to use.
_ANSWER_SCALE, _GATE_SCALE = 0.05, 0.1
_TEXT_SCALE_WITH_ANSWERS, _TEXT_SCALE_ALONE = 0.01, 1.0


@dataclass(frozen=True)
class PointerOutput:
    """The network's output for a batch of queries, from which any rollout's logits follow.

    The network runs once for all the rollouts of a query.
    """

    match: Tensor  # [b, k]: each candidate's dot product with the query, -inf at padding
    gates: Tensor  # [b, p]: how far a pick draws the query toward itself, or pushes it away
    candidates: Tensor  # [b, k, p, d]

    def logits(self, picks: Tensor) -> Tensor:
        """Return the candidates' logits before each pick and after the last, [b, g, t + 1, k].

        `picks`, [b, g, t], are positions in the pool. A candidate already picked gets -inf.
        """
        queries = torch.arange(len(picks), device=picks.device)[:, None, None]
        gated = self.candidates[queries, picks] * self.gates[:, None, None, :, None]
        shift = _dot_products(gated.flatten(1, 2), self.candidates).unflatten(1, picks.shape[1:])
        # The mean over earlier picks, so that eight picks stay on the scale learned with two.
        shift = shift.cumsum(2) / torch.arange(1, picks.shape[2] + 1, device=picks.device)[:, None]
        taken = F.one_hot(picks, self.match.shape[1]).cumsum(2) > 0
        offsets = F.pad(shift.masked_fill(taken, -torch.inf), (0, 0, 1, 0))
        return (self.match[:, None, None] + offsets) / TEMPERATURE


class PoolAttention(nn.Module):
    """A layer in which the query attends to its candidates, at first by similarity alone."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.aim = _zero_linear(width, dim)  # shifts the attention's query
        self.absorb = _zero_linear(2 * dim, width)  # projects the attention's output
        self.trust = _zero_linear(width, 1, bias=True)  # weights the vote

    def forward(
        self, hidden: Tensor, text: Tensor, candidates: Tensor, mask: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the new hidden state, [b, width], and the neighbours' vote on the answer, [b, d].

        `hidden` is [b, width], `text` [b, d], `candidates` [b, k, p, d] and `mask` [b, k], which is
        False at padding. The vote is a gated, attention-weighted mean of the answer codes.
        """
        query = text + scale * self.aim(hidden)
        logits = torch.einsum("bd,bkd->bk", query, candidates[:, :, 0]) / TEMPERATURE
        attention = logits.masked_fill(~mask, -torch.inf).softmax(-1)
        attended = torch.einsum("bk,bkpd->bpd", attention, candidates)
        hidden = _rms_norm(hidden + self.absorb(attended.flatten(1)))
        return hidden, _GATE_SCALE * self.trust(hidden) * attended[:, 1]


class PointerNetwork(nn.Module):
    """The selector's trainable network, which matches each query against its pool of candidates.

    `bank_features`, [bank, views, d], gives the statistics that standardise its input.
    """

    mean: Tensor  # [views * d], over the bank
    spread: Tensor  # [views * d]: the standard deviation over the bank, with a floor
    text_pace: Tensor  # a scalar that scales every learned change to the query's text

    def __init__(self, bank_features: Tensor, width: int, layers: int, uses_answers: bool) -> None:
        super().__init__()
        _, views, dim = bank_features.shape
        spread = bank_features.flatten(1).std(0)
        self.register_buffer("mean", bank_features.flatten(1).mean(0))
        self.register_buffer("spread", spread.clamp(min=0.1 * spread.mean().item() + 1e-8))
        scale = _TEXT_SCALE_WITH_ANSWERS if uses_answers else _TEXT_SCALE_ALONE
        self.register_buffer("text_pace", torch.tensor(scale))
        self.project = nn.Linear(views * dim, width, bias=False)
        self.layers = nn.ModuleList(PoolAttention(width, dim) for _ in range(layers))
        self.to_text = _zero_linear(width, dim)
        self.to_answer = _zero_linear(width, dim)
        self.gate = _zero_linear(width, 2, bias=True)

    def backbone(self) -> list[nn.Module]:
        """Return the input and output projections, which `selector.freeze_backbone` freezes."""
        return [self.project, self.to_text, self.to_answer]

    def forward(self, features: Tensor, candidates: Tensor, mask: Tensor) -> PointerOutput:
        """Rewrite each query and match it against its candidates.

        `features` is [b, views, d], `candidates` [b, k, p, d], and `mask` [b, k], False at padding.
        """
        text = features[:, 0]
        hidden = _rms_norm(F.gelu(self.project((features.flatten(1) - self.mean) / self.spread)))
        answer = torch.zeros_like(text)
        for layer in self.layers:
            hidden, vote = layer(hidden, text, candidates, mask, self.text_pace)
            answer = answer + vote
        text = text + self.text_pace * self.to_text(hidden)
        answer = answer + _ANSWER_SCALE * self.to_answer(hidden)
        match = _dot_products(torch.stack([text, answer], dim=1)[:, None], candidates)[:, 0]
        gates = _GATE_SCALE * self.gate(hidden)
        return PointerOutput(match.masked_fill(~mask, -torch.inf), gates, candidates)


def _dot_products(vectors: Tensor, candidates: Tensor) -> Tensor:
    """Return the products, [b, n, k], of `vectors`, [b, n, p, d], and `candidates`, [b, k, p, d].

    `einsum` copies the candidates first, which takes longer than the product.
    """
    return vectors.flatten(2) @ candidates.flatten(2).mT


def _zero_linear(in_features: int, out_features: int, bias: bool = False) -> nn.Linear:
    """Return a linear layer whose parameters all start at zero."""
    layer = nn.Linear(in_features, out_features, bias=bias)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def _rms_norm(hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden, hidden.shape[-1:])
