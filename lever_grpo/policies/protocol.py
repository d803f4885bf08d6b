"""What training needs from a policy, whether its actions are tokens or picks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lever_grpo.core.rollouts import Example, GroupedRollouts
from lever_grpo.models.precision import Precision
from lever_grpo.policies.memory_plan import MemoryPlan

E = TypeVar("E", bound=Example)
Result = TypeVar("Result")
Weights = dict[str, Tensor]
Stage = Literal["pretrain", "grpo"]


class PolicyOutput(NamedTuple):
    """The log-probs and entropy of rollouts, each [rows, actions] with a row for each rollout.

    A policy fills in the first four fields. `logprobs_with_kl` adds the reference's.
    """

    log_probs: Tensor
    loss_mask: Tensor
    entropy: Tensor
    all_log_probs: Tensor | None = None  # [rows, actions, choices], where the choices are few
    reference_log_probs: Tensor | None = None
    kl: Tensor | None = None


class Policy(nn.Module, ABC, Generic[E]):
    """The network that is trained. It computes the log-probs of rollouts, whoever sampled them."""

    max_actions: int
    sequence_ratio: Literal["sequence_mean", "sequence_sum"]  # what `grpo.ratio=sequence` means
    precision = Precision.named("float32")
    master_dtype: torch.dtype | None = None  # of its shards, if not that of the weights as loaded
    logprob_tolerance = 0.005  # the mean gap between two passes' log-probs that rounding explains
    mixes_groups = True  # whether one forward pass may hold rollouts of different groups
    is_sharded = False  # if so, every rank's backward pass has to reach every trainable weight

    def __init__(self) -> None:
        super().__init__()
        self.memory = MemoryPlan()

    @abstractmethod
    def compute_logprobs(
        self, examples: Sequence[E], rollouts: GroupedRollouts, temperature: float
    ) -> PolicyOutput:
        """Run the present weights over each example's rollouts, with gradient."""

    @abstractmethod
    def trainable_state_dict(self) -> Weights:
        """Return the tensors that any stage trains, by name. Checkpoints store only these."""

    def sampler_state_dict(self) -> Weights:
        """Return the tensors that a sampler with its own copy of the model is sent, by name."""
        return self.trainable_state_dict()

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write all that is needed to use the policy into an empty folder."""

    def exported_parameters(self) -> list[Tensor]:
        """Return the parameters whose values an export needs."""
        return list(self.parameters())

    def forward(self, work: Callable[[], Result]) -> Result:
        """Do some work with the weights, inside the hooks that sharding puts on a module."""
        return work()

    def begin_stage(self, stage: Stage) -> None:
        """Set `requires_grad` on the weights that this stage trains, if stages differ in that."""

    def keep_media(self, examples: Sequence[E]) -> None:
        """Keep what sampling computes of these examples' media, for the update that follows."""

    def trainable_parameters(self) -> list[Tensor]:
        """Return the parameters that the present stage trains."""
        return [weight for weight in self.parameters() if weight.requires_grad]

    def trained_parts(self, examples: Sequence[E]) -> dict[str, list[Tensor]]:
        """Return the weights that a gradient from these examples has to reach, by model part."""
        return {"network": self.trainable_parameters()}

    def describe_trained(self) -> str:
        """Say which weights the present stage trains, and which it leaves frozen."""
        return f"{sum(weight.numel() for weight in self.trainable_parameters()):,} weights"

    def blocks(self) -> list[nn.Module]:
        """Return the layers that every pass runs once each, which sharding gathers one by one."""
        return []


def padded_loss_mask(rollouts: GroupedRollouts) -> Tensor:
    """Stack the rollouts' loss masks into [rows, actions], padded with false."""
    masks = [rollout.loss_mask for group in rollouts for rollout in group]
    padded = np.zeros((len(masks), max(map(len, masks))), dtype=bool)
    for row, mask in zip(padded, masks, strict=True):
        row[: len(mask)] = mask
    return torch.from_numpy(padded)
