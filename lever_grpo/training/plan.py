"""The order of the data. It is a function of the seed, so a resumed run needs only its position."""

import bisect
import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lever_grpo.config.algorithm import Curriculum, Off
from lever_grpo.config.schema import TaskMix
from lever_grpo.core.rollouts import Example
from lever_grpo.core.seeds import random_for
from lever_grpo.errors import UserError
from lever_grpo.training.curriculum import eligible

NO_CURRICULUM = Off(name="none")


class Batch:
    """The examples of one batch, and where they are in the plan.

    `positions` index the task's examples if the batch is `online`, and else its stored groups.
    `eligible` has all positions that the epoch may use, by task. This is no dataclass, since
    Lightning would copy one at every step.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        positions: Sequence[int] = (),
        epoch: int = 0,
        online: bool = True,
        eligible: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.examples = examples
        self.positions = positions
        self.epoch = epoch
        self.online = online
        self.eligible = eligible or {}


class Epochs:
    """Shuffled batches of `size` examples, each of which holds the tasks in `mix`'s shares.

    There are `epochs` epochs, numbered from `first_epoch`, or without end if that is None, and at
    most `limit` batches. The curriculum limits an epoch to some examples, by their `success_rates`.
    `online` only labels the batches as ones to sample fresh rollouts for. An epoch is drawn when
    it is reached, so their number costs nothing.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        size: int,
        *,
        seed: object,
        mix: Mapping[str, TaskMix],
        epochs: int | None,
        limit: int | None = None,
        first_epoch: int = 0,
        online: bool = False,
        curriculum: Curriculum = NO_CURRICULUM,
        success_rates: Sequence[float] | None = None,
    ) -> None:
        tasks = np.array([example.task for example in examples])
        self._members = {str(task): np.flatnonzero(tasks == task) for task in np.unique(tasks)}
        shares = {task: mix.get(task, TaskMix()).share for task in self._members}
        self._counts = allocate_batch(size, shares)
        self._rates = np.zeros(len(examples)) if success_rates is None else np.array(success_rates)
        self._seed, self._curriculum, self._first_epoch = seed, curriculum, first_epoch
        self._epoch = lru_cache(2)(self._draw)
        self._examples = examples
        self.online = online
        # Once the curriculum has ended, all epochs are equally long.
        uneven = min(getattr(curriculum, "epochs", 0), epochs or sys.maxsize)
        lengths = (len(self._epoch(epoch)) for epoch in range(uneven))
        self._starts = [*itertools.accumulate(lengths, initial=0)]
        self._full_length = math.ceil(len(examples) / size)
        later = sys.maxsize if epochs is None else (epochs - uneven) * self._full_length
        self._length = min(self._starts[-1] + later, sys.maxsize if limit is None else limit)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Batch:
        if index >= self._length:
            raise IndexError(index)
        epoch = bisect.bisect_right(self._starts, index) - 1
        offset = index - self._starts[epoch]
        later, offset = divmod(offset, self._full_length)
        return self._epoch(epoch + later)[offset]

    def _draw(self, number: int) -> list[Batch]:
        epoch = self._first_epoch + number
        allowed = {
            task: indices[eligible(self._curriculum, self._rates[indices], epoch)]
            for task, indices in self._members.items()
        }
        drawn = _epoch_positions(allowed, self._counts, random_for(self._seed, "order", epoch))
        return [
            Batch([self._examples[i] for i in positions], positions, epoch, self.online, allowed)
            for positions in map(np.ndarray.tolist, drawn)
        ]


@dataclass(frozen=True)
class Plan:
    """All of a stage's batches: those of each part in turn."""

    parts: Sequence[Epochs] = ()

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, index: int) -> Batch:
        for part in self.parts:
            if index < len(part):
                return part[index]
            index -= len(part)
        raise IndexError(index)


def check_tasks(examples: Sequence[Example], mix: Mapping[str, TaskMix], size: int) -> None:
    """Refuse a mix that names a task the data lacks, or that a batch can't hold."""
    tasks = sorted({example.task for example in examples})
    for name in set(mix) - set(tasks):
        raise UserError(f"tasks.{name} is not among the data's tasks: {', '.join(tasks)}.")
    allocate_batch(size, dict.fromkeys(tasks, 1.0))


def allocate_batch(size: int, shares: Mapping[str, float]) -> dict[str, int]:
    """Divide a batch among tasks in proportion (Sainte-Lague), with at least one seat each."""
    if size < len(shares):
        raise UserError(f"prompts_per_step={size} can't hold each of the {len(shares)} tasks.")
    counts = dict.fromkeys(shares, 1)
    for _ in range(size - len(shares)):
        counts[max(shares, key=lambda task: shares[task] / (counts[task] + 0.5))] += 1
    return counts


def _epoch_positions(
    allowed: Mapping[str, np.ndarray], counts: Mapping[str, int], rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the shuffled positions for each batch of one epoch, with `counts` from each task.

    An epoch draws as many examples as are eligible. Among several tasks, a scarce one repeats.
    """
    steps = math.ceil(sum(map(len, allowed.values())) / sum(counts.values()))
    streams = {}
    for task, indices in allowed.items():
        rounds = math.ceil(steps * counts[task] / len(indices)) if len(allowed) > 1 else 1
        streams[task] = np.concatenate([rng.permutation(indices) for _ in range(rounds)])
    for step in range(steps):
        yield np.concatenate([streams[t][step * n : (step + 1) * n] for t, n in counts.items()])
