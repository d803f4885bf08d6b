"""What the training stages need from a task: examples, and a verdict on what the policy does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Generic

from lever_grpo.groups import Group, Outcome, Prediction, Sample
from lever_grpo.policies.protocol import E, Policy
from lever_grpo.runs.statistics import summarise

Predictor = Callable[[Sequence[E]], list[Prediction]]


class Task(ABC, Generic[E]):
    train: Sequence[E]
    val: Sequence[E]
    test: Sequence[E]
    fingerprint: str  # changes whenever the data does
    scored_by: str  # completes "Scores are ..." under the results
    headline: Sequence[str] = ()  # further metrics to show there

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

    def contenders(self, entry: str, policy: Policy[E]) -> dict[str, Predictor[E]]:
        """The baselines, and then the policy under the name `entry`."""
        return {**self.baselines(), entry: partial(self.evaluate, policy)}

    def summarise(self, predictions: Sequence[Prediction]) -> dict[str, float]:
        """A task adds the metrics that are not means of its examples' scores."""
        return summarise(predictions)

    def variant(self, example: E, occasion: object) -> E:
        """A training example as it is shown this time: with other frames of its clip, say."""
        return example

    def begin_step(self, step: int, steps: int, epoch: int) -> None:
        """For rewards that depend on how far GRPO has come."""

    def remember_in(self, folder: Path) -> None:
        """Where to keep what a resumed run must find unchanged, and could not make again."""
