"""Sampling from a language policy in this process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lever_grpo.config.language import Decoding
from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.protocol import Sampler
from lever_grpo.policies.language.backends import batches_for
from lever_grpo.policies.language.decoding.token_sampler import TokenSampler
from lever_grpo.policies.language.memory_plan import SamplingBatch
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.policies.memory_plan import is_out_of_memory
from lever_grpo.rendering.tokens import Rendered
from lever_grpo.runtime import console


class LocalSampler(Sampler[Rendered]):
    """Generates completions with the very model that is being trained."""

    def __init__(self, policy: LanguagePolicy, settings: Decoding) -> None:
        self.policy = policy
        self.settings = settings
        self.temperature = settings.temperature
        self.draws_from_policy = not settings.changes_probabilities

    @torch.no_grad()
    def sample(
        self, prompts: Sequence[Rendered], count: int, seeds: Sequence[int] | None
    ) -> list[list[Rollout]]:
        if seeds is not None:  # sampled rollouts are trained on next, and greedy ones are not
            self.policy.backend.pin_media(prompts)
        plan_batches = partial(self._batches, prompts, count)
        while True:
            try:
                return self._sample_batches(prompts, count, seeds, plan_batches())
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.policy.memory.shrink("sampling", plan_batches)
            console.warn("Sampling ran out of memory, and starts again with smaller batches.")

    def episode_batches(self, lengths: Sequence[int]) -> list[list[int]]:
        return self.policy.memory.episode_batches(lengths) if lengths else []

    def caching_prefixes(self) -> AbstractContextManager[None]:
        return self.policy.backend.caching_prefixes()

    def _batches(self, prompts: Sequence[Rendered], count: int) -> list[SamplingBatch]:
        """Return the memory plan's batches, cut to one prompt where media can't be batched."""
        lengths, backend = [prompt.length for prompt in prompts], self.policy.backend
        return [
            SamplingBatch(indices[part], rollouts)
            for indices, rollouts in self.policy.memory.sampling_batches(lengths, count)
            for part in batches_for(backend, [prompts[i] for i in indices], len(indices))
        ]

    def _sample_batches(
        self,
        prompts: Sequence[Rendered],
        count: int,
        seeds: Sequence[int] | None,
        batches: list[SamplingBatch],
    ) -> list[list[Rollout]]:
        groups: list[list[Rollout]] = [[] for _ in prompts]
        shape = (count, self.settings.max_new_tokens)
        for indices, wanted in batches:
            uniforms = None
            if seeds is not None:
                by_prompt = [np.random.default_rng(seeds[i]).random(shape)[wanted] for i in indices]
                uniforms = torch.from_numpy(np.concatenate(by_prompt))
            rollouts = self._generate([prompts[i] for i in indices], len(wanted), uniforms)
            for row, rollout in enumerate(rollouts):
                groups[indices[row // len(wanted)]].append(rollout)
        return groups

    def _generate(
        self, prompts: Sequence[Rendered], count: int, uniforms: Tensor | None
    ) -> list[Rollout]:
        """Return the rollouts of one batch of prompts, in the order of the prompts."""
        policy, rows, tuning = self.policy, len(prompts) * count, self.policy.backend.head.tuning
        device = policy.model.device
        limits = [prompt.room(self.settings.max_new_tokens) for prompt in prompts]
        changes = {"temperature": self.temperature, "max_new_tokens": max(limits)}
        settings = self.settings.model_copy(update=changes)
        token_sampler = TokenSampler(settings, policy.renderer, rows, uniforms, tuning, device)
        with policy.autocast(keep_casts=True):
            policy.backend.generate(prompts, count, token_sampler)
        rollouts = token_sampler.rollouts(self.weights_version)
        return [rollout.first(limits[row // count]) for row, rollout in enumerate(rollouts)]
