"""What training needs from a task: examples, and rewards for the policy's rollouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic

from PIL.Image import Image

from lever_grpo.core.estimates import summarise
from lever_grpo.core.rollouts import Group, GroupedRollouts, Prediction, RewardResult, Rollout
from lever_grpo.core.seeds import digest
from lever_grpo.episodes.runner import OnGroup, Runner
from lever_grpo.episodes.teacher import Teacher
from lever_grpo.policies.protocol import E, Policy

_GRADERS_VERSION = 1  # raise it when a built-in grader would give some answer another score
Predictor = Callable[[Sequence[E]], list[Prediction]]


class Task(ABC, Generic[E]):
    """A problem to train on: its three splits, its rewards, and how it is evaluated."""

    train: Sequence[E]
    val: Sequence[E]
    test: Sequence[E]
    fingerprint: str  # changes whenever the data does
    scored_by: str  # completes "Scores are ..." under the results
    headline: Sequence[str] = ()  # further metrics to show there
    trade_off: tuple[str, str] | None = None  # two metrics to plot against each other
    draws_answers = False  # whether `pictures` shows the answer itself, as a mask
    accuracy_terms: Sequence[str] = ()  # a rollout is judged by the first of these that it has
    leaks: Sequence[str] = ()  # where the training rows were that also occur in held-out data
    reward_weights: Mapping[str, float] = MappingProxyType({})  # by term; 1 if it is not listed
    target_length: float | None = None  # the median of the task's own answers, in actions
    baselines_are_costly = False  # whether a baseline takes as long to evaluate as the policy
    has_media = False  # whether a language model has to see images or clips
    brings_groups = False  # whether its stored groups come from a file, and so cost nothing
    teacher: Teacher | None = None  # whose log-probs are distilled into the policy
    stored_share = 1.0  # the fraction of its stored groups that a dry run has collected

    @abstractmethod
    def compute_rewards(
        self, examples: Sequence[E], rollouts: GroupedRollouts, seeds: Sequence[int] = ()
    ) -> list[list[RewardResult]]:
        """Return the reward of each rollout, grouped by example as the rollouts are.

        A reward that draws random numbers does so from its group's seed, or else its example's id.
        """

    @abstractmethod
    def graders(self) -> dict[str, object]:
        """Return, for each score, JSON values that change with the code and settings behind it."""

    @abstractmethod
    def rows_hash(self, examples: Sequence[E]) -> str:
        """Return a hash of these held-out examples."""

    @abstractmethod
    def stored_groups(self) -> list[Group]:
        """Return the rewarded groups that RCE, SFT and offline GRPO train on."""

    @abstractmethod
    def evaluate(
        self, policy: Policy[E], runner: Runner[E], examples: Sequence[E]
    ) -> list[Prediction]:
        """Return the policy's scored prediction for each held-out example."""

    @cached_property
    def identity(self) -> dict[str, str]:
        """A hash of each held-out split and of each score's grader, which comparisons go by."""
        graders = {name: digest(_GRADERS_VERSION, x)[:12] for name, x in self.graders().items()}
        return {"val": self.rows_hash(self.val), "test": self.rows_hash(self.test), **graders}

    def baselines(self) -> Mapping[str, Predictor[E]]:
        """Return the ways to predict without training, by name."""
        return {}

    def summarise(self, predictions: Sequence[Prediction]) -> dict[str, float]:
        """Return the means of the predictions' scores, and any other metrics of the task's."""
        return summarise(predictions)

    @property
    def longest_sequence(self) -> int:
        """About the most tokens that a language model reads at once, and 0 for another policy."""
        return 0

    def augment(self, example: E, seed_key: object) -> E:
        """Return a training example as it is shown this time, such as with other video frames."""
        return example

    def begin_step(self, step: int, steps: int, epoch: int) -> None:
        """Note how far GRPO has come, for rewards that depend on it."""

    def early_scoring(self, step: int | None) -> OnGroup[E] | None:
        """Return a function that starts on a group's rewards while others sample, if there can be.

        `compute_rewards` then finds them by the seed. `step` is the group's, if it is a later one.
        """
        return None

    def close(self) -> None:
        """End the processes that run the user's code."""

    def set_cache_dir(self, folder: Path) -> None:
        """Set the folder where collected rollouts are saved for resuming."""

    # The rest is for the doctor and the report.

    @cached_property
    def names(self) -> list[str]:
        """The names of the data sources that the training examples belong to."""
        return sorted({example.task for example in self.train})

    def remarks(self, predictions: Sequence[Prediction]) -> list[str]:
        """Return what the task itself has to say of a policy's test results, in sentences."""
        return []

    def probes(self) -> list[E]:
        """Return a few training examples for the doctor to try the policy on before training."""
        return list(self.train[:2])

    def other_media(self, example: E) -> E | None:
        """Return the example with its pixels inverted, or None if it has no media."""
        return None

    def junk_rollouts(self, example: E) -> list[Rollout]:
        """Return rollouts that no sound reward would call correct, if there are such."""
        return []

    def boundary(self, example: E, rollout: Rollout) -> str:
        """Describe, for the user, where the prompt ends and which tokens the loss covers."""
        return ""

    def texts(self, example: E, rollouts: Sequence[Rollout]) -> tuple[str, list[str]]:
        """Return an example and its rollouts as text, for people to read."""
        return str(example.id), [str(rollout.actions) for rollout in rollouts]

    def source(self, example: E) -> dict[str, Any]:
        """Return what leads back to an example: its row, its media and its truth."""
        return {}

    def drawing(self, example: E, rollout: Rollout) -> dict[str, Any]:
        """Return the details from which `pictures` draws a rollout, if it `draws_answers`."""
        return {}

    def target_and_thought(self, example: E) -> list[Rollout]:
        """Return an SFT target that has no thought, and the same after one, if there is such."""
        return []

    def pictures(self, example: E, prediction: Prediction) -> list[Image]:
        """Return the images that the report shows beside this prediction."""
        return []

    def limit_stored_groups(self, limit: int) -> None:
        """Make no more than about `limit` stored groups, if they are costly. Set `stored_share`."""
