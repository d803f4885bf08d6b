"""The largest sampling batch and training pass that a config can bring about, run for real."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Group, Rollout
from lever_grpo.policies.language.decoding.token_sampler import TokenSampler
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.policies.language.policy import LanguagePolicy, Prompt
from lever_grpo.policies.micro_batches import micro_batches
from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.strategies.reference import Reference, logprobs_with_kl
from lever_grpo.training.memory.tracker import LiveBytes

_FIRST_TOKEN = 20  # above the special tokens of small vocabularies


def run_worst_case(
    policy: LanguagePolicy, strategy: TrainStrategy, config: LanguageConfig, prompt_tokens: int
) -> dict[str, float]:
    """Return the peak bytes in tensors while sampling and while updating, under the memory plan.

    Every prompt is this long, no two begin alike, and every completion runs to the limit.
    """
    count = -(-config.grpo.prompts_per_step // config.trainer.ranks)
    prompts = [Prompt(id=i, tokens=(_FIRST_TOKEN + i,) * prompt_tokens) for i in range(count)]
    reference = None if config.kl.name == "none" else Reference(strategy)
    trainable = policy.trainable_parameters()
    moments = [torch.zeros_like(weight) for weight in trainable * 2]
    held = [*chain(policy.parameters(), policy.buffers(), moments)]
    held += reference.weights.values() if reference else ()
    samples_here = config.sampler.name == "local"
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
    """Run the first sampling batch's prompts, and its last decoding step.

    The plain path can't skip to its last step, so for it the plan's estimate is returned instead.
    """
    backend, plan, limit = policy.backend, policy.memory, config.sampling.max_new_tokens
    lengths = [prompt.length for prompt in prompts]
    indices, rollouts = plan.sampling_batches(lengths, config.grpo.full_group_size)[0]
    if not isinstance(backend, PackedBackend):
        return plan.estimate_sampling([lengths[i] for i in indices], len(rollouts))
    rows, tuning = len(indices) * len(rollouts), backend.head.tuning
    # On a CPU, top-p looks at the probabilities, and a tensor without data has none.
    settings = config.sampling.model_copy(update={} if tuning.is_gpu else {"top_p": 1})
    uniforms = torch.zeros(rows, limit, dtype=torch.float64)
    sampler = TokenSampler(settings, policy.renderer, rows, uniforms, tuning, policy.model.device)
    with policy.autocast(keep_casts=True):
        cache, logits, _ = backend.prefill([prompts[i] for i in indices], len(rollouts), limit)
        cache.reserve(limit * 4 // 5)  # so that the last growth is counted
        cache.reserve(limit)
        for _ in range(min(2, limit)):
            sampler.add_tokens(logits.float())
            cache.advance(sampler.rows)
            logits = backend.decode(cache, sampler.newest)
    return 0


def _update(
    policy: LanguagePolicy,
    strategy: TrainStrategy,
    reference: Reference | None,
    config: LanguageConfig,
    prompts: list[Prompt],
) -> float:
    """Run a step's first pass, forward and backward, on top of an earlier pass's gradients."""
    rollouts = [Rollout((_FIRST_TOKEN,) * policy.max_actions)] * config.grpo.full_group_size
    groups = [Group(prompt, rollouts, []) for prompt in prompts]
    limit = policy.memory.micro_batch_limit(groups, config.optimizer.micro_batch_size)
    first = micro_batches(groups, limit, rank=0, world_size=1)[0]
    for weight in policy.trainable_parameters():
        weight.grad = torch.zeros_like(weight)
    output = logprobs_with_kl(strategy, reference, first.examples, first.rollouts, 1.0)
    (output.log_probs + output.entropy).sum().backward()
    policy.zero_grad()
    return 0
