"""The loss that the config names, built in or the user's own, with its settings bound."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lever_grpo.algorithm.loss import (
    LOSSES,
    Loss,
    LossFunction,
    LossInputs,
    RatioLevel,
    total_loss,
)
from lever_grpo.config.algorithm import ClipConfig
from lever_grpo.config.functions import bind, blaming
from lever_grpo.config.schema import Config
from lever_grpo.policies.memory_plan import is_out_of_memory
from lever_grpo.runtime import console

_say_once = cache(console.warn)


def loss_function(config: Config, sequence_ratio: RatioLevel) -> LossFunction:
    """Return the run's loss. `sequence_ratio` is what `grpo.ratio=sequence` is for the policy."""
    offered: dict[str, Any] = {
        "clip": (config.clip.low, config.clip.high)
        if isinstance(config.clip, ClipConfig)
        else None,
        "level": "token" if config.grpo.ratio == "token" else sequence_ratio,
        "entropy_coef": config.grpo.entropy_coef,
    }
    left_over = config.loss.left_over()
    arguments = config.loss.arguments(*left_over)
    function = bind("loss", config.loss.name, LOSSES, arguments, offered | left_over)
    return partial(_own_loss, function, config) if config.loss.is_own else function


def _own_loss(function: Callable[[LossInputs], Any], config: Config, inputs: LossInputs) -> Loss:
    """Call a user's loss, check what it returns, and complete that to a `Loss`."""
    with blaming(f"The loss {config.loss.name}", is_out_of_memory) as fault:
        returned = function(inputs)
    values, mask = returned.total if isinstance(returned, Loss) else returned, inputs.loss_mask
    if not isinstance(values, Tensor):
        raise fault(f"returned a {type(values).__name__}, not a tensor")
    if values.shape not in ((), mask.shape):
        raise fault(
            f"returned the shape {list(values.shape)}, which is neither a scalar nor one value for "
            f"each action, {list(mask.shape)}"
        )
    if not values.requires_grad:
        raise fault("has no gradient. Compute it from inputs.log_probs, without detaching them")
    # Log-probs that have overflowed are no fault of the loss, and the step deals with them.
    if inputs.log_probs[mask].isfinite().all() and not values.where(mask, 0).isfinite().all():
        raise fault("returned NaN or infinity for finite log-probs")
    if isinstance(returned, Loss):
        return returned
    if values.ndim:
        return total_loss(inputs, values, config.grpo.entropy_coef)
    if inputs.beta or config.grpo.entropy_coef or inputs.importance_weights is not None:
        _say_once(
            f"The loss {config.loss.name} returns a scalar, so the run adds no KL term, entropy "
            "bonus or importance weight to it. It does if the loss returns each action's value."
        )
    return Loss(values, values.detach(), torch.zeros_like(mask), inputs.ratio().detach())
