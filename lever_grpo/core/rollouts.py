"""The plain data that passes between samplers, tasks and training: rollouts and their rewards."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, takewhile
from typing import Any, TypeVar

from lever_grpo.core.episodes import Episode

Value = TypeVar("Value")
SET = "held-out set"  # the detail of a prediction that names its held-out set, if there are several
SAMPLES = "sampled outputs"  # the detail that holds those of `eval.samples`, which tables leave out
OVERLONG = "overlong_penalty"  # the reward term that grpo.overlong_share adds in training


@dataclass(frozen=True, eq=False, kw_only=True)
class Example:
    """One input that a policy acts on. Each kind of policy adds the fields that it reads."""

    id: int  # unique within its split
    task: str = "main"  # the source of data that it belongs to, in a mix of several

    @property
    def where(self) -> str:
        """What a message calls it."""
        return f"example {self.id}"


@dataclass(frozen=True)
class Rollout:
    """One attempt at an example: a language model's tokens, or a selector's picks.

    `log_probs`, `versions` and `loss_mask` have an entry for each action. The mask is true where
    the policy chose the action, and false where the environment wrote it. Left out, it is all true.

    The actions follow the example's prompt, unless `contexts` says otherwise. Each of its entries
    has the index of an action, and all that the policy had read before that action. An episode has
    one where its environment added to the prompt, and one after each image that it was shown. An
    agent has one for each request that does not continue the one before.
    """

    actions: tuple[int, ...]
    truncated: bool = False
    log_probs: tuple[float, ...] | None = field(default=None, compare=False)  # as they were drawn
    loss_mask: tuple[bool, ...] = ()
    versions: tuple[int, ...] = field(default=(), compare=False)  # of the weights that sampled
    contexts: tuple[tuple[int, Any], ...] = field(default=(), compare=False)
    episode: Episode | None = field(default=None, compare=False)  # None: a single reply
    # The sampler's log-probs before top-p and the like. Left out, they are `log_probs`.
    policy_log_probs: tuple[float, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "loss_mask", self.loss_mask or (True,) * len(self.actions))
        object.__setattr__(self, "policy_log_probs", self.policy_log_probs or self.log_probs or ())
        if len(self.loss_mask) != len(self.actions):
            raise ValueError(f"{len(self.actions)} actions have a mask of {len(self.loss_mask)}")

    @property
    def chosen_count(self) -> int:
        """The number of actions that the policy chose."""
        return sum(self.loss_mask)

    def first(self, count: int) -> "Rollout":
        """Return the rollout cut off after at most this many actions."""
        return replace(
            self,
            actions=self.actions[:count],
            truncated=self.truncated or len(self.actions) > count,
            log_probs=self.log_probs and self.log_probs[:count],
            policy_log_probs=self.policy_log_probs[:count],
            loss_mask=self.loss_mask[:count],
            versions=self.versions[:count],
            contexts=tuple(entry for entry in self.contexts if entry[0] < count),
        )

    def first_reply(self) -> "Rollout":
        """Return the policy's first turn alone, as if it had followed the example's prompt."""
        return replace(self.first(len([*takewhile(bool, self.loss_mask)])), contexts=())

    def at_chosen(self, values: Iterable[Value] | None) -> list[Value]:
        """Filter values that are given for each action down to the actions the policy chose."""
        return list(compress(values or (), self.loss_mask))


GroupedRollouts = Sequence[Sequence[Rollout]]  # for each example, its rollouts


@dataclass(frozen=True)
class RewardResult:
    """The reward of one rollout, with the terms that it is made of."""

    reward: float | None  # None: not scored
    correct: bool = False
    terms: Mapping[str, float] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)  # what a reward function logged
    extras: Mapping[str, Any] = field(default_factory=dict)  # and what it gave to `log_extra`


def reward_name(source: str) -> str:
    """Return the name of the term that a function of `reward.functions` gives."""
    return re.split("[:/]", source.rstrip("/"))[-1]


@dataclass(frozen=True)
class Group:
    """The rollouts of one example, with the reward result of each."""

    example: Example
    rollouts: list[Rollout]
    results: list[RewardResult]

    @property
    def rewards(self) -> list[float | None]:
        """Each rollout's reward, or None where it was not scored."""
        return [result.reward for result in self.results]

    @property
    def best_reward(self) -> float | None:
        """The highest of the rollouts' rewards, if any was scored."""
        return max((reward for reward in self.rewards if reward is not None), default=None)

    @property
    def success(self) -> float:
        """The share of the scored rollouts that are correct."""
        correct = [result.correct for result in self.results if result.reward is not None]
        return sum(correct) / max(len(correct), 1)

    def scored(self) -> "Group":
        """Return the group without the rollouts that have no reward."""
        kept = [reward is not None for reward in self.rewards]
        return Group(
            self.example, [*compress(self.rollouts, kept)], [*compress(self.results, kept)]
        )


@dataclass(frozen=True)
class Prediction:
    """The output for one held-out example, with its scores."""

    id: int
    task: str
    actions: list[int]
    scores: dict[str, float]  # `reward` and `accuracy` among them; empty if not scored
    details: dict[str, Any]  # for people: the input, the output, the truth
