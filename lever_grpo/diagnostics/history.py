"""The doctor's record of a run so far. It is all plain values, and goes into each checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lever_grpo.algorithm import is_live
from lever_grpo.core.rollouts import Group, Prediction

Peak = tuple[int, dict[int, float]]  # a step, and the reward of each validation example there


class GroupSummary(NamedTuple):
    """The counts and means of one group. Checkpoints store the fields in this order."""

    task: str
    size: int  # the number of rollouts
    scored: int  # how many of them have a reward
    correct: int  # how many are correct
    live: bool  # whether their rewards differ
    identical: bool  # whether all have the same actions
    reward: float  # the mean over those that are scored
    length: float  # the mean number of actions that the policy chose
    truncated: int  # how many were cut off
    calls: tuple[tuple[str, ...], ...] = ()  # each `ToolCall` of its episodes, as plain values
    # Sums over its pairs of the gap in the score that accuracy goes by: over all, and over those
    # whose rewards are in the other order.
    gaps: float = 0.0
    reversed_gaps: float = 0.0


def summarise_group(group: Group, accuracy_terms: Sequence[str] = ()) -> GroupSummary:
    """Reduce a group to the counts and means that the checks read."""
    rewards, rollouts = [reward for reward in group.rewards if reward is not None], group.rollouts
    gaps, reversed_gaps = _gaps(group.scored(), accuracy_terms)
    return GroupSummary(
        task=group.example.task,
        size=len(rollouts),
        scored=len(rewards),
        correct=sum(result.correct for result in group.results),
        live=is_live(rewards),
        identical=all(rollout.actions == rollouts[0].actions for rollout in rollouts),
        reward=sum(rewards) / max(len(rewards), 1),
        length=sum(rollout.chosen_count for rollout in rollouts) / max(len(rollouts), 1),
        truncated=sum(rollout.truncated for rollout in rollouts),
        calls=tuple(tuple(call) for x in rollouts if x.episode for call in x.episode.calls),
        gaps=gaps,
        reversed_gaps=reversed_gaps,
    )


def _gaps(group: Group, accuracy_terms: Sequence[str]) -> tuple[float, float]:
    results = group.results
    name = next((x for x in accuracy_terms if all(x in result.terms for result in results)), None)
    if name is None:
        return 0.0, 0.0
    scores, rewards = np.array([x.terms[name] for x in results]), np.array(group.rewards)
    leads = np.subtract.outer(scores, scores).clip(min=0)  # [better, worse]
    return float(leads.sum()), float(leads[np.less.outer(rewards, rewards)].sum())


def share_correct(groups: Sequence[GroupSummary]) -> float:
    """Return the share of the groups' scored rollouts that are correct."""
    return sum(group.correct for group in groups) / max(sum(group.scored for group in groups), 1)


@dataclass
class History:
    """The latest groups, the ranges of rewards, and recent metrics. Checkpoints store the names."""

    steps: list[list[GroupSummary]] = field(default_factory=list)  # the window, by step
    rewards: dict[str, list[float]] = field(default_factory=dict)  # by task: lowest and highest
    terms: dict[str, list[float]] = field(default_factory=dict)  # by term: lowest and highest
    first: dict[str, float] = field(default_factory=dict)  # by task: its mean reward at the start
    progress: list[float] = field(default_factory=list)  # by step; up is better
    entropy: float | None = None  # in the latest step that measured it
    entropies: list[float] = field(default_factory=list)  # of GRPO's first and latest steps
    clipped: list[float] = field(default_factory=list)  # share of ratios, in the latest steps
    non_finite: int = 0  # the latest steps in a row whose gradient was not finite
    tied_from_start: int | None = 0  # the number of scored groups so far; None once one was live
    peak: Peak | None = None  # the stage's highest validation reward

    @property
    def groups(self) -> list[GroupSummary]:
        """The summaries of all groups in the window, oldest first."""
        return [group for step in self.steps for group in step]

    def add_step(self, groups: Sequence[GroupSummary], window: int) -> None:
        """Add a step's groups, and drop the oldest steps while `window` groups would remain."""
        self.steps.append(list(groups))
        if self.tied_from_start is not None:
            scored = [group for group in self.steps[-1] if group.scored > 1]
            has_live = any(group.live for group in scored)
            self.tied_from_start = None if has_live else self.tied_from_start + len(scored)
        while sum(map(len, self.steps[1:])) >= window:
            del self.steps[0]

    def record_groups(self, groups: Sequence[Group]) -> None:
        """Widen the ranges of rewards and terms to take in these groups' rollouts."""
        for group in groups:
            for result in group.results:
                if result.reward is not None:
                    self._record_reward(group.example.task, result.reward, result.terms)

    def record_validation(self, predictions: Sequence[Prediction]) -> None:
        """Widen the ranges to take in these predictions, and keep each task's first mean reward."""
        rewards: dict[str, list[float]] = {}
        for prediction in predictions:
            if scores := prediction.scores:
                terms = {k[len("terms/") :]: v for k, v in scores.items() if k.startswith("terms/")}
                self._record_reward(prediction.task, scores["reward"], terms)
                rewards.setdefault(prediction.task, []).append(scores["reward"])
        self.first = {task: fmean(values) for task, values in rewards.items()} | self.first

    def state_dict(self) -> dict[str, Any]:
        """Return the history as plain values, for a checkpoint."""
        return vars(self) | {"steps": [list(map(tuple, step)) for step in self.steps]}

    @classmethod
    def from_state_dict(cls, saved: Mapping[str, Any]) -> "History":
        """Rebuild a history from its `state_dict`."""
        steps = [[GroupSummary(*group) for group in step] for step in saved["steps"]]
        # An older checkpoint does not say whether a group was ever live, so one may have been.
        fields: dict[str, Any] = {"tied_from_start": None, **saved, "steps": steps}
        return cls(**fields)

    def _record_reward(self, task: str, reward: float, terms: Mapping[str, float]) -> None:
        _widen_range(self.rewards, task, reward)
        for name, value in terms.items():
            _widen_range(self.terms, name, value)


def _widen_range(ranges: dict[str, list[float]], name: str, value: float) -> None:
    low, high = ranges.get(name) or (value, value)
    ranges[name] = [min(low, value), max(high, value)]
