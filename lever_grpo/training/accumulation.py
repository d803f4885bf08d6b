"""Summing one optimiser step's gradient over micro-batches and ranks."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from pytorch_lightning import LightningModule
from torch import Tensor

from lever_grpo.core.rollouts import Group
from lever_grpo.errors import UserError
from lever_grpo.policies.memory_plan import is_out_of_memory
from lever_grpo.policies.micro_batches import MicroBatch, micro_batches
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import console, ranks

# From a micro-batch to its shares of the step's loss and of its metrics.
MicroBatchLoss = Callable[[MicroBatch], tuple[Tensor, dict[str, Tensor]]]

_SHARDED_OUT_OF_MEMORY = (
    "The update ran out of memory, and a sharded step can't be repeated. Resume with a lower "
    "execution.memory_gb or optimizer.micro_batch_size."
)


def accumulate_gradient(
    module: LightningModule,
    context: RunContext,
    groups: Sequence[Group],
    compute_loss: MicroBatchLoss,
    loss_scale: float,
) -> Counter[str]:
    """Leave the gradient of the groups' loss in the weights, and return the summed metrics.

    If one rank runs out of memory, all start again with smaller micro-batches.
    """
    policy = context.policy

    def parts_of(rank: int) -> list[MicroBatch]:
        limit = policy.memory.micro_batch_limit(groups, context.config.optimizer.micro_batch_size)
        mixes_groups = policy.mixes_groups or not policy.is_sharded
        return micro_batches(groups, limit, rank, ranks.world_size(), mixes_groups)

    def describe_passes() -> object:
        parts = chain(*map(parts_of, range(ranks.world_size())))
        return [(x.rows, policy.memory.recomputes(x.examples, x.rollouts)) for x in parts]

    while True:
        sums = _try_backward(module, context, parts_of(ranks.rank()), compute_loss, loss_scale)
        by_rank = ranks.all_gather(sums)
        if None not in by_rank:
            break
        policy.zero_grad()
        policy.memory.shrink("update", describe_passes)
        console.warn("The update ran out of memory, and starts again with smaller passes.")
    context.strategy.reduce_gradient(module)
    totals: Counter[str] = Counter()
    for sums in by_rank:
        totals.update(sums)
    return totals


def _try_backward(
    module: LightningModule,
    context: RunContext,
    parts: list[MicroBatch],
    compute_loss: MicroBatchLoss,
    loss_scale: float,
) -> dict[str, float] | None:
    """Run this rank's passes. Return its shares of the metrics, or None if memory ran out."""
    sums: dict[str, Any] = {}
    scale = loss_scale * ranks.world_size()  # ranks average, and the shares are meant to add up
    with ranks.crash_on_error(), context.strategy.accumulating():
        try:
            for part in parts:
                loss, shares = compute_loss(part)
                module.manual_backward(loss * (0 if part.is_filler else scale))
                shares = {} if part.is_filler else shares | {"loss": loss}
                for name, share in shares.items():
                    sums[name] = sums.get(name, 0) + share.detach()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if context.policy.is_sharded:  # the other ranks are waiting inside their own pass
                raise UserError(_SHARDED_OUT_OF_MEMORY) from None
            return None
    return {name: float(total) for name, total in sums.items()}
