"""The largest sampling batch and training pass that a config can bring about, run for real."""

from collections.abc import Callable
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Group, Rollout
from lever_grpo.engine.local.draw import Draw
from lever_grpo.engine.local.model_runner import ModelRunner
from lever_grpo.engine.local.pages import PagePool
from lever_grpo.engine.local.scheduler import Scheduler
from lever_grpo.engine.local.sequence import OpenRequest, Sequence
from lever_grpo.engine.protocol import Reply, Request
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.policies.language.policy import LanguagePolicy, Prompt
from lever_grpo.policies.micro_batches import micro_batches
from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.strategies.reference import Reference, logprobs_with_kl
from lever_grpo.training.memory.tracker import LiveBytes

_FIRST_TOKEN = 20  # above the special tokens of small vocabularies
_LENGTHS_TRIED = 200


def run_worst_case(
    policy: LanguagePolicy, strategy: TrainStrategy, config: LanguageConfig, prompt_tokens: int
) -> dict[str, float]:
    """Return the peak bytes in tensors while sampling and while updating, under the memory plan.

    Every prompt is this long, and no two begin alike. What a vision tower takes is estimated.
    """
    policy.memory.expect_prompts(prompt_tokens)
    count = -(-config.grpo.prompts_per_step // config.trainer.ranks)
    prompts = [Prompt(id=i, tokens=(_FIRST_TOKEN + i,) * prompt_tokens) for i in range(count)]
    reference = None if config.kl.name == "none" else Reference(strategy)
    trainable = policy.trainable_parameters()
    moments = [torch.zeros_like(weight) for weight in trainable * 2]
    held = [*chain(policy.parameters(), policy.buffers(), moments)]
    held += reference.weights.values() if reference else ()
    samples_here = config.sampler.runs_policy
    return {
        "sampling": _peak(held, lambda: _sample(policy, config, prompts) if samples_here else 0),
        "update": _peak(held, lambda: _update(policy, strategy, reference, config, prompts)),
    }


def _peak(held: list[Tensor], work: Callable[[], float]) -> float:
    """Return the most bytes that are alive during some work, plus those that it returns."""
    if held[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        return work() + torch.cuda.max_memory_allocated()
    with LiveBytes(held) as tracker:
        return work() + tracker.peak


@torch.no_grad()
def _sample(policy: LanguagePolicy, config: LanguageConfig, prompts: list[Prompt]) -> float:
    """Run the first prompts to be admitted and a decoding step, beside the fullest cache.

    The plain path can't skip to its last step, so for it the plan's estimate is returned instead.
    """
    backend, limits = policy.backend, policy.memory.sampling_limits()
    length, limit = prompts[0].length, config.sampling.max_new_tokens
    size = config.grpo.full_group_size
    groups = len(prompts) * (1 + config.sampler.max_staleness)
    if not isinstance(backend, PackedBackend):
        rows = min(groups * size, limits.rows_of_a_wave(length))
        return policy.memory.estimate_sampling(length, rows)
    pool = PagePool(limits.pages, backend.head.tuning.page_size)
    scheduler = Scheduler(pool, limits.rows)
    for group in range(groups):
        prompt = Prompt(id=group, tokens=(_FIRST_TOKEN + group,) * length)
        owner = OpenRequest(Request(prompt), Reply(), backend)
        for row in range(size):
            scheduler.add(Sequence(owner, (0, group * size + row), limit, 1.0, np.zeros(limit)))
    prefills = scheduler.admit(ahead=False)
    draw = Draw(config.sampling, policy.renderer, policy.model.device, looks_at_values=False)
    runner = ModelRunner(backend, draw, limits)
    growth = len(scheduler.running) * (pool.pages_for(length + limit) - pool.pages_for(length))
    runner.cache.reserve(pool.highest + 1 + growth, pool.capacity + 1)
    with backend.sampling(keep_casts=True):
        sequences, _ = runner.prefill(prefills)
        for sequence in sequences:
            sequence.tokens.append(_FIRST_TOKEN)
        batch = runner.batch_of(sequences, steps=1)
        if backend.head.tuning.is_gpu:  # where the kernel gathers no pages
            batch = batch._replace(tables=batch.tables[:, :1], lengths=batch.lengths * 0)
        else:
            width = pool.pages_for(length + limit)
            batch = batch._replace(tables=batch.tables[:, :1].repeat(1, width))
        runner.decoding_step(batch)
    return policy.memory.encoding(length)


def _update(
    policy: LanguagePolicy,
    strategy: TrainStrategy,
    reference: Reference | None,
    config: LanguageConfig,
    prompts: list[Prompt],
) -> float:
    """Run the fullest pass, forward and backward, on top of an earlier pass's gradients."""
    prompts, rollouts = _fullest_pass(policy, config, prompts)
    for weight in policy.trainable_parameters():
        weight.grad = torch.zeros_like(weight)
    output = logprobs_with_kl(strategy, reference, prompts, rollouts, 1.0)
    (output.log_probs + output.entropy).sum().backward()
    policy.zero_grad()
    in_tower = policy.memory.costs.tower.in_training(policy.memory.recomputes(prompts, rollouts))
    return in_tower * sum(prompt.length for prompt in prompts)


def _fullest_pass(
    policy: LanguagePolicy, config: LanguageConfig, prompts: list[Prompt]
) -> tuple[list[Prompt], list[list[Rollout]]]:
    """Return the pass that takes the most memory, over all lengths that completions may have.

    The longest completions need not give it. Shorter ones may fill the limit more closely, and may
    keep their activations where those would have them recomputed.
    """
    plan, size = policy.memory, config.grpo.full_group_size
    shortest = max(config.sampling.min_new_tokens, 1)
    passes = []
    for length in np.unique(np.geomspace(shortest, policy.max_actions, _LENGTHS_TRIED).round()):
        rollouts = [Rollout((_FIRST_TOKEN,) * int(length))] * size
        groups = [Group(prompt, rollouts, []) for prompt in prompts]
        limit = plan.micro_batch_limit(groups, config.optimizer.micro_batch_size)
        passes.append(micro_batches(groups, limit, rank=0, world_size=1)[0])
    fullest = max(passes, key=lambda part: plan.estimate_pass(part.examples, part.rollouts))
    return cast(list[Prompt], fullest.examples), fullest.rollouts
