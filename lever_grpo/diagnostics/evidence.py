"""The inputs of the checks: probe rollouts, a window of groups, and a validation's results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from lever_grpo.core.rollouts import GroupedRollouts, Prediction, Rollout
from lever_grpo.diagnostics.history import GroupSummary, History
from lever_grpo.policies.protocol import PolicyOutput
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import ranks
from lever_grpo.strategies.reference import Reference, logprobs_with_kl

_PROBED_ACTIONS = 256  # of each rollout, so that a probe needs less memory than training does


def logprob_tolerance(context: RunContext, temperature: float | None = None) -> float:
    """Return the mean gap between two passes' log-probs that rounding alone can explain.

    `temperature` is that of the log-probs, if it is not the sampler's.
    """
    rounding = max(context.policy.logprob_tolerance, context.sampler.logprob_tolerance)
    return context.config.doctor.logprob_gap or rounding / min(
        temperature or context.temperature, 1
    )


def sampler_log_probs(rollouts: Sequence[Rollout]) -> torch.Tensor:
    """Return the sampler's log-probs of the actions that the policy chose, end to end: [chosen]."""
    return torch.tensor(
        [x for rollout in rollouts for x in rollout.at_chosen(rollout.policy_log_probs)]
    )


@dataclass
class Probe(RunContext):
    """A run with a few training examples and rollouts of them, which get no rewards or training."""

    examples: Sequence[Any]
    rollouts: GroupedRollouts
    reference: Reference | None

    @classmethod
    def sample(
        cls, context: RunContext, examples: Sequence[Any], reference: Reference | None
    ) -> "Probe":
        """Make a probe with two fresh rollouts of each example, from fixed seeds."""
        sample = partial(context.runner.rollouts, examples, 2, range(len(examples)))
        with context.sampler.awake():
            groups = ranks.on_rank_zero(sample)
        rollouts = [[rollout.first(_PROBED_ACTIONS) for rollout in group] for group in groups]
        parts = context.config, context.task, context.runner, context.strategy
        return cls(*parts, examples, rollouts, reference)

    @cached_property
    def output(self) -> PolicyOutput:
        """The policy's and the reference's log-probs of the rollouts, when first asked for."""
        return self.compute_logprobs(self.examples)

    @torch.no_grad()
    def compute_logprobs(self, examples: Sequence[Any]) -> PolicyOutput:
        """Compute the rollouts' log-probs now, as replies to these examples."""
        return logprobs_with_kl(
            self.strategy, self.reference, examples, self.rollouts, self.temperature
        )

    @property
    def flat_rollouts(self) -> list[Rollout]:
        """The rollouts of all examples, in the order of the output's rows."""
        return [rollout for group in self.rollouts for rollout in group]


@dataclass
class Window(RunContext):
    """A run with summaries of its latest groups, or of all of its stored ones."""

    groups: Sequence[GroupSummary]
    history: History
    stored: bool = False

    @property
    def is_full(self) -> bool:
        """Whether there are enough groups to justify a stop."""
        return self.stored or len(self.groups) >= self.config.doctor.window

    @property
    def can_warn(self) -> bool:
        """Whether there are enough groups for a warning, which needs fewer than a stop."""
        return self.stored or 3 * len(self.groups) >= self.config.doctor.window

    @property
    def can_stop(self) -> bool:
        """Whether a fault in these groups dooms the run, and so may stop it.

        Bad stored groups leave some hope if GRPO goes on to sample its own, or is skipped.
        """
        grpo = self.config.grpo
        return not self.stored or not (grpo.skipped or grpo.samples_online)

    def __str__(self) -> str:
        count = f"{len(self.groups):,}"
        return f"the {count} stored groups" if self.stored else f"the last {count} groups"


@dataclass(frozen=True)
class Validation:
    """A stage's latest validation, beside its first and its best so far."""

    stage: str
    title: str
    step: int
    steps: int  # of the whole stage
    count: int  # of the stage's validations so far, without the one at its start
    start: Sequence[Prediction]
    latest: Sequence[Prediction]
    best: Sequence[Prediction]
    best_step: int
    metrics: Mapping[str, float]  # the latest's, with `outputs_changed` and `weights_moved`
    first_step: int = 0  # that of `start`, which for a branch is its parent's
