"""Sampling a selector's picks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.protocol import Reply, Request, Sampler
from lever_grpo.selector.bank import Query
from lever_grpo.selector.policy import SelectorPolicy

_QUERIES_AT_ONCE = 256


class SelectorSampler(Sampler[Query]):
    """Picks `shots` demonstrations from each query's pool, one after another."""

    def __init__(self, policy: SelectorPolicy, temperature: float, shots: int) -> None:
        super().__init__(temperature)
        self.policy = policy
        self.shots = shots
        self._waiting: list[tuple[Request[Query], Reply]] = []

    def submit(self, request: Request[Query]) -> Reply:
        self._waiting.append((request, Reply()))
        return self._waiting[-1][1]

    def step(self, ahead: bool = False) -> bool:
        """Answer a batch of requests, which have to ask alike."""
        waiting = [pair for pair in self._waiting if not pair[1].cancelled()]
        batch, self._waiting = waiting[:_QUERIES_AT_ONCE], waiting[_QUERIES_AT_ONCE:]
        if not batch:
            return False
        requests = [request for request, _ in batch]
        noise = pad_sequence([*map(self._noise, requests)], batch_first=True).permute(0, 2, 3, 1)
        groups = self._pick([x.prompt for x in requests], noise, requests[0].temperature)
        for (_, reply), group in zip(batch, groups, strict=True):
            reply.set_result(group)
        return True

    def _noise(self, request: Request[Query]) -> Tensor:
        """Return Gumbel noise, [candidates, rollouts, picks], or zeros for a greedy request."""
        shape = len(request.prompt.pool), request.count, self.shots
        if request.seed is None:
            return torch.zeros(shape)
        return torch.from_numpy(np.random.default_rng(request.seed).gumbel(size=shape))

    @torch.no_grad()
    def _pick(
        self, queries: Sequence[Query], noise: Tensor, temperature: float
    ) -> list[list[Rollout]]:
        """Take the best candidate at each turn, after adding noise to the logits.

        `noise` is [queries, rollouts, picks, candidates]. Gumbel noise makes this a softmax sample.
        """
        search, pools = self.policy.search(queries)
        picks, log_probs = pools.new_zeros(len(queries), noise.shape[1], 0), []
        for turn_noise in noise.to(search.match).unbind(2):
            logits = search.logits(picks)[:, :, -1] / temperature
            best = (logits + turn_noise).argmax(-1, keepdim=True)
            picks = torch.cat([picks, best], dim=2)
            log_probs.append(logits.log_softmax(-1).gather(-1, best))
        versions = (self.weights_version or 0,) * self.shots
        bank_ids = pools.gather(1, picks.flatten(1)).view_as(picks)
        return [
            [
                Rollout(tuple(ids), log_probs=tuple(values), versions=versions)
                for ids, values in zip(*group, strict=True)
            ]
            for group in zip(bank_ids.tolist(), torch.cat(log_probs, dim=2).tolist(), strict=True)
        ]
