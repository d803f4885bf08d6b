"""How one optimiser step is divided among ranks and forward passes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lever_grpo.core.rollouts import Example, Group, Rollout
from lever_grpo.policies.memory_plan import MicroBatchLimit

_Row = tuple[Group, Rollout, int]  # the last is its place among all rollouts of the step


@dataclass(frozen=True)
class MicroBatch:
    """The rollouts of one forward and backward pass."""

    number: int  # among this rank's passes of the step
    examples: list[Example]
    rollouts: list[list[Rollout]]  # for each example, all of its group or a part
    rows: list[int]  # each rollout's place among all rollouts of the step
    is_filler: bool  # it adds no gradient, and runs to keep this rank in step with the others


def micro_batches(
    groups: Sequence[Group], limit: MicroBatchLimit, rank: int, world_size: int, mixed: bool = True
) -> list[MicroBatch]:
    """Return this rank's micro-batches, each within the limit or of one rollout.

    Every rank gets the same number of them. Unless `mixed`, each holds rollouts of one group.
    """
    place = itertools.count()
    numbered = [[(group, rollout, next(place)) for rollout in group.rollouts] for group in groups]
    by_rank = [_split(share, limit, mixed) for share in _deal(numbered, limit, world_size)]
    own = by_rank[rank]
    passes = own + [rows[:1] for rows in max(by_rank, key=len)[len(own) :]]
    return [_micro_batch(i, rows, is_filler=i >= len(own)) for i, rows in enumerate(passes)]


def _deal(groups: list[list[_Row]], limit: MicroBatchLimit, ranks: int) -> list[list[list[_Row]]]:
    """Cut the groups into a share for each rank, with equal tokens to within one rollout's.

    They are lined up by the rank that sampled them, which has their media cached. So most stay
    there, and fewer groups than ranks are divided.
    """
    lined_up = [rows for rank in range(ranks) for rows in groups[rank::ranks] if rows]
    tokens = [limit.tokens(rows[0][0]) for rows in lined_up]
    total = sum(map(sum, tokens))
    shares: list[list[list[_Row]]] = [[] for _ in range(ranks)]
    dealt = 0.0
    for rows, counts in zip(lined_up, tokens, strict=True):
        by_rank = defaultdict(list)
        for row, count in zip(rows, counts, strict=True):
            by_rank[int((dealt + count / 2) / total * ranks)].append(row)
            dealt += count
        for rank, part in by_rank.items():
            shares[rank].append(part)
    return shares


def _split(groups: list[list[_Row]], limit: MicroBatchLimit, mixed: bool) -> list[list[_Row]]:
    """Cut groups into passes. By cost, a group is divided only if it overfills a pass by itself."""
    if size := limit.rollouts:
        runs = [list(itertools.chain(*groups))] if mixed else groups
        return [run[start : start + size] for run in runs for start in range(0, len(run), size)]
    passes: list[list[_Row]] = []
    used = math.inf
    for rows in groups:
        example = rows[0][0].example
        prompt = limit.prompt_cost(example)
        costs = [limit.rollout_cost(example, rollout) for _, rollout, _ in rows]
        used = used + prompt if mixed and used + prompt + sum(costs) <= 1 else math.inf
        for row, cost in zip(rows, costs, strict=True):
            if used + cost > 1:
                passes.append([])
                used = prompt
            passes[-1].append(row)
            used += cost
    return passes


def _micro_batch(number: int, rows: list[_Row], is_filler: bool) -> MicroBatch:
    by_group = [list(run) for _, run in itertools.groupby(rows, key=lambda row: id(row[0]))]
    return MicroBatch(
        number=number,
        examples=[run[0][0].example for run in by_group],
        rollouts=[[rollout for _, rollout, _ in run] for run in by_group],
        rows=[place for _, _, place in rows],
        is_filler=is_filler,
    )
