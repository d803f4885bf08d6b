"""What the training stages need from a task: examples, and a verdict on what the policy does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from lever_grpo.groups import Group, Outcome, Prediction, Sample
from lever_grpo.policies.protocol import E, Policy

Predictor = Callable[[Sequence[E]], list[Prediction]]


class Task(ABC, Generic[E]):
    train: Sequence[E]
    val: Sequence[E]
    test: Sequence[E]
    fingerprint: str  # changes whenever the data does
    scored_by: str  # completes "Scores are ..." under the results

    @abstractmethod
    def judge(
        self, examples: Sequence[E], samples: Sequence[Sequence[Sample]]
    ) -> list[list[Outcome]]:
        """Reward whole groups of samples."""

    @abstractmethod
    def stored_groups(self) -> list[Group]:
        """Judged groups of training examples, for pretraining and offline GRPO."""

    @abstractmethod
    def evaluate(self, policy: Policy[E], examples: Sequence[E]) -> list[Prediction]: ...

    def baselines(self) -> Mapping[str, Predictor[E]]:
        """What a user could do without training, by name."""
        return {}
