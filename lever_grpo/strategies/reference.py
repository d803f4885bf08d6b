"""The reference policy of the KL term, and a pass of the policy beside it."""

from collections.abc import Sequence

import torch

from lever_grpo.algorithm import exact_kl, token_kl
from lever_grpo.core.rollouts import Example, GroupedRollouts
from lever_grpo.policies.protocol import PolicyOutput, Weights
from lever_grpo.strategies.base import TrainStrategy


class Reference:
    """A frozen copy of the policy as it is now, or as `saved` holds it.

    Only the trainable weights are copied. For a pass, they take the place of the policy's own.
    """

    def __init__(self, strategy: TrainStrategy, saved: Weights | None = None) -> None:
        self.strategy = strategy
        self.weights = strategy.frozen_copy(saved)

    @torch.no_grad()
    def compute_logprobs(
        self, examples: Sequence[Example], rollouts: GroupedRollouts, temperature: float
    ) -> PolicyOutput:
        """Run the reference over each example's rollouts."""
        with self.strategy.swapped(self.weights):
            return self.strategy.forward(examples, rollouts, temperature)

    def state_dict(self) -> Weights:
        """Return copies of the reference's weights, on the CPU."""
        return self.strategy.copies_on_host(self.weights)


def logprobs_with_kl(
    strategy: TrainStrategy,
    reference: Reference | None,
    examples: Sequence[Example],
    rollouts: GroupedRollouts,
    temperature: float,
) -> PolicyOutput:
    """Run the policy over rollouts. If there is a reference, add its log-probs and the KL."""
    # The reference goes first, since swapping weights would spoil the policy's backward pass.
    frozen = reference.compute_logprobs(examples, rollouts, temperature) if reference else None
    return with_kl(strategy.forward(examples, rollouts, temperature), frozen)


def with_kl(output: PolicyOutput, frozen: PolicyOutput | None) -> PolicyOutput:
    """Add the reference's log-probs for the same rollouts, if any, and the KL from them."""
    if frozen is None:
        return output
    if output.all_log_probs is None or frozen.all_log_probs is None:
        kl = token_kl(output.log_probs, frozen.log_probs)
    else:
        kl = exact_kl(output.all_log_probs, frozen.all_log_probs)
    return output._replace(reference_log_probs=frozen.log_probs, kl=kl)
