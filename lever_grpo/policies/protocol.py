"""What the training stages need from a policy, whatever its actions are."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

from torch import Tensor, nn

from lever_grpo.groups import Example, Sample

E = TypeVar("E", bound=Example)
Weights = dict[str, Tensor]
Stage = Literal["pretrain", "grpo"]


@dataclass(frozen=True)
class Scores:
    """Each is [rows, actions], with a row for each sample, in order."""

    log_probs: Tensor
    mask: Tensor
    entropy: Tensor
    kl: Tensor | None  # None until a reference is taken
    reference: Tensor | None = None  # its log-probs


class Policy(nn.Module, ABC, Generic[E]):
    """Samples action sequences for examples, and scores them again with gradient."""

    max_actions: int
    sequence_ratio: Literal["sequence_mean", "sequence_sum"]
    rounding = 0.005  # the mean gap between two passes' log-probs that its precision explains

    @abstractmethod
    def sample(self, examples: Sequence[E], count: int, seeds: Sequence[int]) -> list[list[Sample]]:
        """`count` samples of each example, without gradient. They depend on its seed alone."""

    @abstractmethod
    def greedy(self, examples: Sequence[E]) -> list[Sample]: ...

    @abstractmethod
    def score(self, examples: Sequence[E], samples: Sequence[Sequence[Sample]]) -> Scores: ...

    @abstractmethod
    def begin_stage(self, stage: Stage) -> None:
        """Set `requires_grad` on the weights that this stage trains."""

    @abstractmethod
    def weights(self) -> Weights:
        """A copy, on the CPU, of the weights that any stage trains."""

    @abstractmethod
    def load_weights(self, weights: Mapping[str, Tensor]) -> None: ...

    @abstractmethod
    def take_reference(self, weights: Mapping[str, Tensor] | None = None) -> None:
        """Freeze the present weights, or those given, as what `score` measures KL against."""

    @abstractmethod
    def drop_reference(self) -> None: ...

    def trained_parts(self, examples: Sequence[E]) -> dict[str, list[Tensor]]:
        """By name, the weights of each part that a gradient from these examples has to reach."""
        return {"network": [weight for weight in self.parameters() if weight.requires_grad]}

    @abstractmethod
    def reference_weights(self) -> Weights | None: ...

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write all that is needed to use the policy into an empty folder."""
