"""Calling a reward function as TRL would, where it lives, with checks on what it returns."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lever_grpo.config.functions import accepted_arguments, as_function, signature_of
from lever_grpo.episodes.rewards.verl import from_verl, is_verl_function
from lever_grpo.workers.calls import CallFailure, Instance
from lever_grpo.workers.description import names_in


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


class Description(NamedTuple):
    """What the trainer needs to know of a reward function."""

    parameters: set[str]
    required: set[str]  # the parameters without a default, but for those that `score` adds
    takes_any: bool  # whether it takes any keyword
    may_read_environments: bool
    is_async: bool
    names: set[str]  # that its code mentions


def describe(function: Any, source: str) -> Description:
    """Describe the reward function that a setting names."""
    adapted = _as_trl_takes_it(as_function(function, source))
    signature = signature_of(adapted)
    takes_any = bool(accepted_arguments(signature, {"": None}))
    reads = "environments" in signature.parameters or (takes_any and adapted is function)
    is_async = inspect.iscoroutinefunction(function)
    required = {
        name
        for name, x in signature.parameters.items()
        if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
    } - {"log_metric", "log_extra"}
    return Description(
        {*signature.parameters}, required, takes_any, reads, is_async, names_in(function)
    )


def score(
    function: Callable[..., Any],
    size: int,
    columns: Mapping[str, Sequence[Any]],
    shared: Mapping[str, Any],
    *environments: Instance,
) -> Any:
    """Return the `Scores` of `size` completions, or a coroutine for them if the function is one."""
    scores = Scores([])

    def log_extra(column: str, values: Sequence[Any]) -> None:
        plain = [x if isinstance(x, int | float | None) else str(x) for x in values]
        scores.extras |= {column: plain} if len(plain) == size else {}

    def with_rewards(returned: Any) -> Scores:
        scores.rewards = _validated(returned, size)
        return scores

    async def awaited(awaitable: Any) -> Scores:
        return with_rewards(await awaitable)

    arguments = {name: _copied(list(values)) for name, values in columns.items()} | {**shared}
    arguments["log_metric"] = lambda name, value: scores.metrics.append((name, float(value)))
    arguments["log_extra"] = log_extra
    if environments:
        arguments["environments"] = [instance.value for instance in environments]
    function = _as_trl_takes_it(function)
    returned = function(**accepted_arguments(signature_of(function), arguments))
    return awaited(returned) if inspect.isawaitable(returned) else with_rewards(returned)


def validate_reward(value: Any) -> float | None:
    """Convert a reward to a float, and NaN to None. Text and infinities raise ValueError."""
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and not math.isinf(number := float(value)):
            return None if math.isnan(number) else number
    raise ValueError(f"{repr(value)[:60]} is neither a finite number nor None")


def _as_trl_takes_it(function: Callable[..., Any]) -> Callable[..., Any]:
    return from_verl(function) if is_verl_function(function) else function


def _validated(returned: Any, size: int) -> list[Reward]:
    rewards = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(rewards, list | tuple):
        problem = f"returned a {type(rewards).__name__}, not a list"
    elif len(rewards) != size:
        problem = f"returned {len(rewards)} values for {size} completions"
    else:
        try:
            return [x if isinstance(x, Unscored) else validate_reward(x) for x in rewards]
        except ValueError as error:
            problem = f"returned a reward that can't be used: {error}"
    raise CallFailure(problem, problem)


def _copied(value: Any) -> Any:
    """Copy lists and dicts at every depth, so that a function may change those that it is given."""
    if type(value) is list:
        return list(map(_copied, value))
    return {key: _copied(value[key]) for key in value} if type(value) is dict else value
