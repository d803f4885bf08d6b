"""Calling one reward function as TRL would, with a time limit and checks on what it returns."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from lever_grpo.config.functions import accepted_arguments, describe_raised, signature_of
from lever_grpo.core.seeds import seeded_globals
from lever_grpo.episodes.rewards.batch import RewardBatch
from lever_grpo.errors import UserError
from lever_grpo.workers.event_loop import run_coroutine
from lever_grpo.workers.time_limit import time_limit


class Unscored:
    """A reward that leaves its completion unscored, where `None` might mean "does not apply"."""


class Skipped(Unscored):
    """A reward that the function failed to give. Its group is unscored, whatever the weight."""


Reward = float | Unscored | None


@dataclass
class Scores:
    """What one call to a reward function returned and logged."""

    rewards: list[Reward]
    metrics: list[tuple[str, float]] = field(default_factory=list)  # given to `log_metric`
    extras: dict[str, list[Any]] = field(default_factory=dict)  # given to `log_extra`

    @staticmethod
    def joined(parts: Sequence["Scores"]) -> "Scores":
        """Return the scores of several calls as those of one."""
        extras: dict[str, list[Any]] = {name: [] for part in parts for name in part.extras}
        for part in parts:
            for name, values in extras.items():
                values += part.extras.get(name, [None] * len(part.rewards))
        rewards = [reward for part in parts for reward in part.rewards]
        return Scores(rewards, [metric for part in parts for metric in part.metrics], extras)


class RewardFailure(BaseException):
    """A reward function raised an error, timed out, or returned something invalid.

    It is not an Exception, so that the function's own `except Exception` can't swallow a timeout.
    """


class RewardTimeout(RewardFailure):
    """A reward function outlasted `reward.timeout`."""


class RewardFunction:
    """Wraps a sync or async reward function, with a time limit and checks on what it returns."""

    def __init__(self, name: str, function: Callable[..., Any], timeout: float | None) -> None:
        self.name = name
        self.function = function
        self.timeout = timeout
        self._signature = signature_of(function)
        self._is_random = False  # whether it has been seen to draw from a global generator

    def __call__(self, call: RewardBatch) -> Scores:
        """Return a valid reward for each completion, or raise `RewardFailure`.

        A function that draws random numbers gets one group at a time, under that group's seed, so
        that its rewards don't depend on how the groups are dealt to ranks.
        """
        if not self._is_random or len(call.groups) == 1:
            with seeded_globals("reward", call.seeds[0]) as has_drawn:
                scores = self._score(call)
                # The judge, which alone has no time limit here, draws the pauses of its retries.
                self._is_random |= has_drawn() and self.timeout is not None
            if not self._is_random or len(call.groups) == 1:
                return scores
        return Scores.joined([self(call.for_group(i)) for i in range(len(call.groups))])

    def _score(self, call: RewardBatch) -> Scores:
        metrics: list[tuple[str, float]] = []
        extras: dict[str, list[Any]] = {}
        loggers = {
            "log_metric": lambda name, value: metrics.append((name, float(value))),
            "log_extra": lambda column, values: extras.update({column: list(values)}),
        }
        columns = accepted_arguments(self._signature, dict(call.columns))
        columns = {name: _copied(list(values)) for name, values in columns.items()}
        rewards = self._invoke({**columns, **call.shared, **loggers})
        rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
        if not isinstance(rewards, list | tuple):
            raise RewardFailure(f"returned a {type(rewards).__name__}, not a list")
        if len(rewards) != call.size:
            raise RewardFailure(f"returned {len(rewards)} values for {call.size} completions")
        whole = {name: values for name, values in extras.items() if len(values) == call.size}
        try:
            valid = [x if isinstance(x, Unscored) else validate_reward(x) for x in rewards]
        except ValueError as error:
            raise RewardFailure(f"returned a reward that can't be used: {error}") from None
        return Scores(valid, metrics, whole)

    def _invoke(self, arguments: dict[str, Any]) -> Any:
        """Call the function with those arguments that it takes, within the time limit."""
        try:
            with self._time_limit():
                returned = self.function(**accepted_arguments(self._signature, arguments))
                return run_coroutine(returned) if inspect.iscoroutine(returned) else returned
        except UserError:
            raise
        except Exception as error:
            raise RewardFailure(describe_raised(error, callers=1)) from None

    def _time_limit(self) -> AbstractContextManager[None]:
        """Interrupt the block with a `RewardTimeout` if it outlasts the timeout."""
        if self.timeout is None:
            return nullcontext()
        message = f"took longer than reward.timeout={self.timeout:g} seconds"
        warning = f"The reward function {self.name} {message}."
        return time_limit(self.timeout, RewardTimeout(message), warning)


def _copied(value: Any) -> Any:
    """Copy lists and dicts at every depth, so that a function may change those that it is given."""
    if type(value) is list:
        return list(map(_copied, value))
    return {key: _copied(value[key]) for key in value} if type(value) is dict else value


def validate_reward(value: Any) -> float | None:
    """Convert a reward to a float, and NaN to None. Text and infinities raise ValueError."""
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and not math.isinf(number := float(value)):
            return None if math.isnan(number) else number
    raise ValueError(f"{repr(value)[:60]} is neither a finite number nor None")
