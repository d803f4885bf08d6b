"""Checks of whether the loss reaches the weights, and of which of its terms steers them."""

import math
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from lever_grpo.algorithm import is_live
from lever_grpo.core.steps import Step
from lever_grpo.diagnostics.evidence import Probe
from lever_grpo.diagnostics.finding import REPORT_IT, Finding, Findings
from lever_grpo.policies.micro_batches import micro_batches
from lever_grpo.strategies.reference import logprobs_with_kl

_CERTAIN = -1e-4  # a log-prob above this may have a gradient that rounds to 0


def no_gradient(probe: Probe) -> Findings:
    """Report each trained part of the policy that the log-probs' gradient does not reach.

    It takes one rollout at a time, so that the probe needs no more memory than training does.
    """
    pending = probe.policy.trained_parts(probe.examples)
    for example, rollouts in zip(probe.examples, probe.rollouts, strict=True):
        if parts := [part for part in probe.policy.trained_parts([example]) if part in pending]:
            output = probe.strategy.forward([example], [rollouts[:1]], probe.temperature)
            log_probs = output.log_probs[output.loss_mask]
            if not log_probs.requires_grad:
                yield _detached_finding(pending)
                return
            weights = [weight for part in parts for weight in pending[part]]
            norms = iter(probe.strategy.gradient_norms(log_probs.sum(), weights))
            for part in parts:
                in_part = [norm for _ in pending[part] if (norm := next(norms)) is not None]
                if in_part and (log_probs.min() > _CERTAIN or any(in_part)):
                    del pending[part]
    for part, weights in pending.items():
        yield Finding(
            "no_gradient",
            "stop",
            f"The log-probs' gradient is 0 on all {len(weights)} trained tensors of the {part}.",
            "That part is frozen, detached, or left out of the scoring pass.",
            REPORT_IT,
            topic=part,
        )


def _detached_finding(parts: dict[str, list[Tensor]]) -> Finding:
    """Build the finding for log-probs that carry no gradient at all."""
    count = sum(weight.numel() for weights in parts.values() for weight in weights)
    return Finding(
        "no_gradient",
        "stop",
        f"The log-probs carry no gradient, and {count:,} weights are trainable.",
        "They come from generation, or from a pass under no_grad." if count else "All are frozen.",
        REPORT_IT,
    )


def kl_dominates(context: Probe, step: Step) -> Findings:
    """Report that the KL term's gradient is too large beside the reward's.

    It measures one micro-batch of live groups alone, where the reward has its best chance.
    """
    beta, size = step.metrics["beta"], context.config.optimizer.micro_batch_size
    is_group_live = [is_live(group.rewards) for group in step.groups]
    live = [group.scored() for group in compress(step.groups, is_group_live)]
    if not beta or not live:
        return
    part = micro_batches(live, context.policy.memory.micro_batch_limit(live, size), 0, 1)[0]
    strategy, weights = context.strategy, context.policy.trainable_parameters()
    output = strategy.forward(part.examples, part.rollouts, context.temperature)
    if context.reference is None or not output.log_probs.requires_grad:
        return
    advantages = torch.cat([*compress(step.advantages, is_group_live)])[part.rows, None]
    gain = (advantages.to(output.log_probs) * output.log_probs)[output.loss_mask].mean()
    reward_norm = _total(strategy.gradient_norms(gain, weights))
    # Sharded weights allow one backward pass for each forward one.
    kl = logprobs_with_kl(
        strategy, context.reference, part.examples, part.rollouts, context.temperature
    ).kl
    assert kl is not None
    kl_norm = _total(strategy.gradient_norms(beta * kl[output.loss_mask].mean(), weights))
    if kl_norm > context.config.doctor.kl_gradient * reward_norm > 0:
        yield Finding(
            "kl_dominates",
            "warn",
            f"On {len(part.examples)} live groups, the KL term's gradient has the norm "
            f"{kl_norm:.3g} and the reward's {reward_norm:.3g}.",
            "The policy is pulled back to its reference harder than toward the reward.",
            f"Try kl.beta={beta * reward_norm / kl_norm / 10:.1g}, or advantage=zscore if the "
            "rewards are small.",
        )


def _total(norms: Sequence[float | None]) -> float:
    """Return the L2 norm of a whole gradient, from those of its tensors."""
    return math.hypot(*filter(None, norms))
