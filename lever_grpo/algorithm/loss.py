"""The policy losses: PPO's, as in GRPO, and those of CISPO and SAPO.

Every reduction is a weight for each row. The weights are computed once for the whole optimiser
step, so the losses of its micro-batches and ranks simply add up, however the rows are dealt.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Reduction = Literal["sequence_mean", "token_mean", "constant", "sequence_sum"]
RatioLevel = Literal["token", "sequence_mean", "sequence_sum"]

_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """Everything that a loss may depend on, for the rollouts of one micro-batch.

    A row is one rollout. Tensors are [rows, actions] unless their comment says otherwise, and mean
    nothing where `loss_mask` is false. Only `log_probs`, `entropy` and `kl` carry a gradient.
    """

    log_probs: Tensor  # under the present weights
    old_log_probs: Tensor  # the trainer's, before it first updated on these rollouts
    sampler_log_probs: Tensor | None  # None for stored rollouts
    reference_log_probs: Tensor | None  # None with kl=none
    entropy: Tensor
    kl: Tensor | None  # from the reference: exact for a selector, estimated for a language model
    beta: float  # the KL's coefficient at this step
    advantages: Tensor  # equal along a row, unless the estimator gives each action its own
    loss_mask: Tensor  # true where the policy chose the action
    loss_weights: Tensor  # [rows]: what each action of a row counts for in the whole step
    importance_weights: Tensor | None = None  # that correct for the sampler, if it needs that

    def ratio(self, level: RatioLevel = "token") -> Tensor:
        """Return the present probability over the old one, [rows, actions]."""
        return probability_ratio(self.log_probs, self.old_log_probs, self.loss_mask, level)

    def reduce(self, values: Tensor) -> Tensor:
        """Return the micro-batch's share of the step's mean of `values`, [rows, actions]."""
        return (values.where(self.loss_mask, 0).sum(-1) * self.loss_weights).sum()


@dataclass(frozen=True)
class Loss:
    """A micro-batch's share of the step's loss, with the values that are logged beside it."""

    total: Tensor
    policy: Tensor  # the surrogate's part of the total
    clipped: Tensor  # [rows, actions]: where the ratio was clipped
    ratio: Tensor  # [rows, actions]


LossFunction = Callable[[LossInputs], Loss]


def row_weights(lengths: Tensor, reduction: Reduction, limit: int | None = None) -> Tensor:
    """Return the loss weight of each row's actions, [rows], from every row's number of actions.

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
    """Return new over old probability, [rows, actions].

    At a sequence level, the whole row's ratio is repeated at each of its actions.
    """
    log_ratio = (log_probs - old_log_probs).where(mask, 0)
    if level != "token":
        length = mask.sum(-1, keepdim=True).clamp(min=1) if level == "sequence_mean" else 1
        log_ratio = (log_ratio.sum(-1, keepdim=True) / length).expand_as(mask)
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def clipped_surrogate(
    ratio: Tensor, advantages: Tensor, clip: tuple[float, float] | None
) -> tuple[Tensor, Tensor]:
    """Return PPO's loss at each action and where it was clipped, both [rows, actions].

    `advantages` is [rows] or [rows, actions]. `clip` says how far the ratio may fall and rise.
    """
    advantages = advantages.reshape(len(ratio), -1)
    gain = ratio * advantages
    if clip is None:
        return -gain, torch.zeros_like(gain, dtype=torch.bool)
    bounded = ratio.clamp(1 - clip[0], 1 + clip[1]) * advantages
    clipped = bounded < gain
    return -bounded.where(clipped, gain), clipped


def total_loss(inputs: LossInputs, surrogate: Tensor, entropy_coef: float = 0.0) -> Loss:
    """Reduce each action's loss, [rows, actions], add the KL term and take off the entropy bonus.

    Any importance weights multiply the surrogate alone.
    """
    if inputs.importance_weights is not None:
        surrogate = surrogate * inputs.importance_weights
    total = policy = inputs.reduce(surrogate)
    if inputs.kl is not None and inputs.beta:
        total = total + inputs.beta * inputs.reduce(inputs.kl)
    if entropy_coef:
        total = total - entropy_coef * inputs.reduce(inputs.entropy)
    return Loss(total, policy.detach(), torch.zeros_like(inputs.loss_mask), inputs.ratio().detach())


def ppo_loss(
    inputs: LossInputs,
    clip: tuple[float, float] | None = (0.2, 0.2),
    level: RatioLevel = "token",
    entropy_coef: float = 0.0,
) -> Loss:
    """Return GRPO's loss, in which an action whose ratio is clipped has no gradient."""
    ratio = inputs.ratio(level)
    surrogate, clipped = clipped_surrogate(ratio, inputs.advantages, clip)
    loss = total_loss(inputs, surrogate, entropy_coef)
    return replace(loss, clipped=clipped & inputs.loss_mask, ratio=ratio.detach())


def cispo_loss(
    inputs: LossInputs,
    max_ratio: float = 5.0,
    level: RatioLevel = "token",
    entropy_coef: float = 0.0,
) -> Loss:
    """Return CISPO's loss, which weights each log-prob by its capped ratio, held constant."""
    ratio = inputs.ratio(level).detach()
    surrogate = -ratio.clamp(max=max_ratio) * inputs.advantages * inputs.log_probs
    loss = total_loss(inputs, surrogate, entropy_coef)
    return replace(loss, clipped=(ratio > max_ratio) & inputs.loss_mask, ratio=ratio)


def sapo_loss(
    inputs: LossInputs,
    temperature_positive: float = 1.0,
    temperature_negative: float = 1.05,
    level: RatioLevel = "token",
    entropy_coef: float = 0.0,
) -> Loss:
    """Return SAPO's loss, whose gradient fades smoothly as the ratio leaves 1."""
    ratio = inputs.ratio(level)
    temperature = torch.where(inputs.advantages > 0, temperature_positive, temperature_negative)
    gate = torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature
    return replace(
        total_loss(inputs, -gate * inputs.advantages, entropy_coef), ratio=ratio.detach()
    )


LOSSES: dict[str, Callable[..., Loss]] = {"ppo": ppo_loss, "cispo": cispo_loss, "sapo": sapo_loss}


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
    importance_weights: Tensor | None = None,
) -> Loss:
    """Call `ppo_loss`, which is what training uses, on separate tensors from your own loop."""
    inputs = LossInputs(
        log_probs=log_probs,
        old_log_probs=old_log_probs,
        sampler_log_probs=None,
        reference_log_probs=None,
        entropy=torch.zeros_like(log_probs) if entropy is None else entropy,
        kl=kl,
        beta=beta,
        advantages=advantages[:, None].expand_as(mask),
        loss_mask=mask,
        loss_weights=weights,
        importance_weights=importance_weights,
    )
    return ppo_loss(inputs, clip, level, entropy_coef)
