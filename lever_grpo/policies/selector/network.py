"""The pointer network. It rewrites the query, and a candidate's logit is its match with the result.

A candidate has two parts, its text's embedding and its answer's code, and so has the rewritten
query. Every learned change starts at zero, so the untrained network is similarity search. All the
weights act on the query's side, which makes a large pool nearly free.

Axes: b queries, k candidates, p parts (text, answer), d embedding, g samples, t picks.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TEMPERATURE = 0.1
# Adam moves all weights at one pace, so these set how fast each path learns. Rewriting the text can
# memorise the training queries, so it is held back, unless there are no answers to go by.
_ANSWER_PACE, _GATE_PACE = 0.05, 0.1
_TEXT_PACE_BESIDE_ANSWERS, _TEXT_PACE_ALONE = 0.01, 1.0


@dataclass(frozen=True)
class Search:
    """A batch of queries, read once for all of their samples."""

    match: Tensor  # [b, k], -inf at padding
    gates: Tensor  # [b, p]: how far a pick draws the query toward itself, or pushes it away
    candidates: Tensor  # [b, k, p, d]

    def logits(self, picks: Tensor) -> Tensor:
        """[b, g, t + 1, k]: the logits before each of `picks`, [b, g, t], and after the last."""
        queries = torch.arange(len(picks), device=picks.device)[:, None, None]
        blended = self.candidates[queries, picks] * self.gates[:, None, None, :, None]
        pull = torch.einsum("bgtpd,bkpd->bgtk", blended, self.candidates)
        # The mean over earlier picks, so that eight picks stay on the scale learned with two.
        pull = pull.cumsum(2) / torch.arange(1, picks.shape[2] + 1, device=picks.device)[:, None]
        taken = F.one_hot(picks, self.match.shape[1]).cumsum(2) > 0
        later = F.pad(pull.masked_fill(taken, -torch.inf), (0, 0, 1, 0))
        return (self.match[:, None, None] + later) / TEMPERATURE


class PoolAttention(nn.Module):
    """The query looks over its pool, at first by plain similarity."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.aim = _silent(width, dim)
        self.absorb = _silent(2 * dim, width)
        self.trust = _silent(width, 1, bias=True)

    def forward(
        self, state: Tensor, text: Tensor, candidates: Tensor, present: Tensor, pace: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The new state, [b, width], and the neighbours' vote on the answer, [b, d]."""
        aim = text + pace * self.aim(state)
        closeness = torch.einsum("bd,bkd->bk", aim, candidates[:, :, 0]) / TEMPERATURE
        attention = closeness.masked_fill(~present, -torch.inf).softmax(-1)
        seen = torch.einsum("bk,bkpd->bpd", attention, candidates)
        state = _normalise(state + self.absorb(seen.flatten(1)))
        return state, _GATE_PACE * self.trust(state) * seen[:, 1]


class PointerNetwork(nn.Module):
    mean: Tensor
    spread: Tensor
    text_pace: Tensor

    def __init__(self, bank_features: Tensor, width: int, layers: int, sees_answers: bool) -> None:
        super().__init__()
        _, views, dim = bank_features.shape
        spread = bank_features.flatten(1).std(0)
        self.register_buffer("mean", bank_features.flatten(1).mean(0))
        self.register_buffer("spread", spread.clamp(min=0.1 * spread.mean().item() + 1e-8))
        pace = _TEXT_PACE_BESIDE_ANSWERS if sees_answers else _TEXT_PACE_ALONE
        self.register_buffer("text_pace", torch.tensor(pace))
        self.project = nn.Linear(views * dim, width, bias=False)
        self.layers = nn.ModuleList(PoolAttention(width, dim) for _ in range(layers))
        self.to_text = _silent(width, dim)
        self.to_answer = _silent(width, dim)
        self.gate = _silent(width, 2, bias=True)

    def backbone(self) -> list[nn.Module]:
        return [self.project, self.to_text, self.to_answer]

    def forward(self, features: Tensor, candidates: Tensor, present: Tensor) -> Search:
        """`features` is [b, views, d], `candidates` [b, k, p, d] and `present` [b, k]."""
        text = features[:, 0]
        state = _normalise(F.gelu(self.project((features.flatten(1) - self.mean) / self.spread)))
        answer = torch.zeros_like(text)
        for layer in self.layers:
            state, vote = layer(state, text, candidates, present, self.text_pace)
            answer = answer + vote
        text = text + self.text_pace * self.to_text(state)
        answer = answer + _ANSWER_PACE * self.to_answer(state)
        match = torch.einsum("bpd,bkpd->bk", torch.stack([text, answer], dim=1), candidates)
        return Search(
            match.masked_fill(~present, -torch.inf), _GATE_PACE * self.gate(state), candidates
        )


def _silent(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def _normalise(state: Tensor) -> Tensor:
    return F.rms_norm(state, state.shape[-1:])
