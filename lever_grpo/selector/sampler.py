"""Sampling a selector's picks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.protocol import Sampler
from lever_grpo.selector.bank import Query
from lever_grpo.selector.policy import SelectorPolicy

_QUERIES_AT_ONCE = 256


class SelectorSampler(Sampler[Query]):
    """Picks `shots` demonstrations from each query's pool, one after another."""

    def __init__(self, policy: SelectorPolicy, temperature: float, shots: int) -> None:
        self.policy = policy
        self.temperature = temperature
        self.shots = shots

    def sample(
        self, prompts: Sequence[Query], count: int, seeds: Sequence[int] | None
    ) -> list[list[Rollout]]:
        if seeds is None:
            no_noise, size = torch.zeros(1, count, self.shots, 1), _QUERIES_AT_ONCE
            batches = (prompts[start : start + size] for start in range(0, len(prompts), size))
            return [group for batch in batches for group in self._pick(batch, no_noise)]
        noise = [  # for each query, [candidates, rollouts, picks]
            torch.from_numpy(np.random.default_rng(seed).gumbel(size=(size, count, self.shots)))
            for size, seed in zip((len(query.pool) for query in prompts), seeds, strict=True)
        ]
        return self._pick(prompts, pad_sequence(noise, batch_first=True).permute(0, 2, 3, 1))

    @torch.no_grad()
    def _pick(self, queries: Sequence[Query], noise: Tensor) -> list[list[Rollout]]:
        """Take the best candidate at each turn, after adding noise to the logits.

        `noise` is [queries, rollouts, picks, candidates]. Gumbel noise makes this a softmax sample.
        """
        search, pools = self.policy.search(queries)
        picks, log_probs = pools.new_zeros(len(queries), noise.shape[1], 0), []
        for turn_noise in noise.to(search.match).unbind(2):
            logits = search.logits(picks)[:, :, -1] / self.temperature
            best = (logits + turn_noise).argmax(-1, keepdim=True)
            picks = torch.cat([picks, best], dim=2)
            log_probs.append(logits.log_softmax(-1).gather(-1, best))
        bank_ids = pools.gather(1, picks.flatten(1)).view_as(picks)
        return [
            [
                Rollout(tuple(ids), log_probs=tuple(values), weights_version=self.weights_version)
                for ids, values in zip(*group, strict=True)
            ]
            for group in zip(bank_ids.tolist(), torch.cat(log_probs, dim=2).tolist(), strict=True)
        ]
