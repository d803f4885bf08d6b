"""The GRPO loss.

Every reduction is a weight for each row. The weights are computed once for the whole optimiser
step, so the losses of its micro-batches and ranks simply add up, however the rows are dealt.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Reduction = Literal["sequence_mean", "token_mean", "constant", "sequence_sum"]
RatioLevel = Literal["token", "sequence_mean", "sequence_sum"]

_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Loss:
    total: Tensor
    policy: Tensor  # the surrogate's part of the total
    clipped: Tensor  # [rows, actions]: where the clip removed the gradient
    ratio: Tensor  # [rows, actions]


def row_weights(lengths: Tensor, reduction: Reduction, limit: int | None = None) -> Tensor:
    """What each action of a row counts for, [rows], given the lengths of all rows of the step.

    `sequence_mean` is GRPO's reduction, `token_mean` DAPO's, and `constant`, which divides by
    rows x `limit`, Dr. GRPO's. A row of length 0 is left out.
    """
    present = (lengths > 0).float()
    rows = present.sum().clamp(min=1)
    match reduction:
        case "sequence_mean":
            return present / (rows * lengths.clamp(min=1))
        case "token_mean":
            return present / lengths.sum().clamp(min=1)
        case "sequence_sum":
            return present / rows
        case "constant" if limit:
            return present / (rows * limit)
    raise ValueError(f"no reduction {reduction!r} with length limit {limit}")


def probability_ratio(
    log_probs: Tensor, old_log_probs: Tensor, mask: Tensor, level: RatioLevel = "token"
) -> Tensor:
    """New over old probability, [rows, actions]. A sequence's ratio repeats along its row."""
    log_ratio = (log_probs - old_log_probs).where(mask, 0)
    if level != "token":
        length = mask.sum(-1, keepdim=True).clamp(min=1) if level == "sequence_mean" else 1
        log_ratio = (log_ratio.sum(-1, keepdim=True) / length).expand_as(mask)
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def clipped_surrogate(
    ratio: Tensor, advantages: Tensor, clip: tuple[float, float] | None
) -> tuple[Tensor, Tensor]:
    """PPO's loss at each action, and where it was clipped. `advantages` is [rows]."""
    gain = ratio * advantages[:, None]
    if clip is None:
        return -gain, torch.zeros_like(gain, dtype=torch.bool)
    bounded = ratio.clamp(1 - clip[0], 1 + clip[1]) * advantages[:, None]
    clipped = bounded < gain
    return -bounded.where(clipped, gain), clipped


def grpo_loss(
    log_probs: Tensor,  # [rows, actions], like old_log_probs, mask, kl and entropy
    old_log_probs: Tensor,
    mask: Tensor,
    advantages: Tensor,  # [rows]
    weights: Tensor,  # [rows], these rows' part of row_weights
    *,
    clip: tuple[float, float] | None = (0.2, 0.2),
    level: RatioLevel = "token",
    kl: Tensor | None = None,
    beta: float = 0.0,
    entropy: Tensor | None = None,
    entropy_coef: float = 0.0,
) -> Loss:
    def reduce(values: Tensor) -> Tensor:
        return (values.where(mask, 0).sum(-1) * weights).sum()

    ratio = probability_ratio(log_probs, old_log_probs, mask, level)
    surrogate, clipped = clipped_surrogate(ratio, advantages, clip)
    total = policy = reduce(surrogate)
    if kl is not None and beta:
        total = total + beta * reduce(kl)
    if entropy is not None and entropy_coef:
        total = total - entropy_coef * reduce(entropy)
    return Loss(total, policy.detach(), clipped & mask, ratio.detach())
