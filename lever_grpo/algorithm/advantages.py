"""How much better each sample did than the rest of its group.

An estimator maps one group's scored rewards, [samples] with two or more, to its advantages.
`advantages` adds what all of them share: unscored samples, the scale and the clamp.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

Estimator = Callable[[Tensor], Tensor]
Rewards = Tensor | Sequence[float | None]

_ROUNDING = 1e-6


def zscore(rewards: Tensor, std_floor: float = 0.1) -> Tensor:
    return centered(rewards) / rewards.std().clamp(min=std_floor)


def centered(rewards: Tensor) -> Tensor:
    return rewards - rewards.mean() if is_live(rewards) else torch.zeros_like(rewards)


def rloo(rewards: Tensor) -> Tensor:
    """Each reward less the mean of the others."""
    return centered(rewards) * len(rewards) / (len(rewards) - 1)


def rank(rewards: Tensor, ties: Literal["mean", "position"] = "mean") -> Tensor:
    """From 1 for the best to -1 for the worst. `position` invents an order among equal rewards."""
    lead = rewards[None, :] - rewards[:, None]  # [sample, other]: how far the other is ahead
    tolerance = _tolerance(rewards)
    tied = lead.abs() <= tolerance
    tied_ahead = tied.tril(-1).sum(1) if ties == "position" else (tied.sum(1) - 1) / 2
    place = ((lead > tolerance).sum(1) + tied_ahead).to(rewards.dtype)
    return 1 - 2 * place / (len(rewards) - 1)


ESTIMATORS: dict[str, Callable[..., Tensor]] = {
    "zscore": zscore,
    "rank": rank,
    "centered": centered,
    "rloo": rloo,
}


def advantages(
    rewards: Rewards, estimator: Estimator = zscore, scale: float = 1.0, limit: float = 5.0
) -> Tensor:
    """One group's advantages, [samples]. A reward of None or NaN is left out, and gets 0."""
    values = as_rewards(rewards)
    scored = ~values.isnan()
    result = torch.zeros_like(values)
    if scored.sum() > 1:
        result[scored] = estimator(values[scored]).clamp(-limit, limit) * scale
    return result.float()


def is_live(rewards: Rewards) -> bool:
    """Whether a group's scored rewards differ by more than rounding."""
    listed = rewards.tolist() if isinstance(rewards, Tensor) else rewards
    values = [value for value in listed if value is not None and not math.isnan(value)]
    return len(values) > 1 and max(values) - min(values) > _ROUNDING * max(1, *map(abs, values))


def as_rewards(rewards: Rewards) -> Tensor:
    if isinstance(rewards, Tensor):
        return rewards if rewards.is_floating_point() else rewards.double()
    return torch.tensor([math.nan if r is None else r for r in rewards], dtype=torch.float64)


def _tolerance(rewards: Tensor) -> Tensor:
    return _ROUNDING * rewards.abs().max().clamp(min=1)
