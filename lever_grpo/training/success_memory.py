"""The adaptive curriculum, which remembers how each prompt did and samples where that teaches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lever_grpo.config.algorithm import Adaptive
from lever_grpo.core.rollouts import Example, Group
from lever_grpo.core.seeds import random_for

_RECENT = 32  # first visits, which show how many new prompts are tied by now


class _Visit(NamedTuple):
    batch: int
    success: float


class SuccessMemory:
    """Each training prompt's latest success, by which it changes the plan's batches.

    A solved prompt always loses its turn, and a hopeless one mostly. A new prompt loses it as often
    as new ones have lately been solved or hopeless, so data that all teaches keeps its plan. A turn
    goes to a partly solved prompt of the same task, and rather to one that has waited long.
    """

    def __init__(self, settings: Adaptive, examples: Sequence[Example], seed: int) -> None:
        self.settings = settings
        self.examples = examples
        self.seed = seed
        self.visits: dict[int, _Visit] = {}  # by the example's position
        self.first_successes: dict[str, list[float]] = {}  # the recent ones, by task
        self.begun: dict[int, list[int]] = {}  # the positions of unfinished batches, by their index

    def choose(self, index: int, planned: Sequence[int]) -> list[int]:
        """Return the positions of a batch. A resumed run begins an unfinished one as it was."""
        if len(self.begun.get(index, ())) != len(planned):  # a branch may have changed the size
            rng = random_for(self.seed, "curriculum", index)
            chosen = self.begun[index] = list(planned)
            freed = [i for i, x in enumerate(planned) if rng.random() >= self._chance_to_keep(x)]
            for task in sorted({self.examples[planned[slot]].task for slot in freed}):
                slots = [slot for slot in freed if self.examples[planned[slot]].task == task]
                replacements = self._partly_solved(task, len(slots), index, rng)
                for slot, position in zip(slots, replacements, strict=False):
                    chosen[slot] = position
        return self.begun[index]

    def remember(self, index: int, groups: Sequence[Group]) -> None:
        """Note the successes of a batch's groups. One without rewards says nothing."""
        self.begun.pop(index, None)
        for group in (group for group in groups if group.best_reward is not None):
            example = group.example
            if example.id not in self.visits:
                earlier = self.first_successes.get(example.task, [])
                self.first_successes[example.task] = [*earlier, group.success][-_RECENT:]
            self.visits[example.id] = _Visit(index, group.success)

    def metrics(self) -> dict[str, float]:
        """Return the shares of all training prompts that are seen, solved and hopeless."""
        successes = np.array([visit.success for visit in self.visits.values()])
        counts = {
            "seen": len(successes),
            "solved": np.sum(successes >= self.settings.solved),
            "hopeless": np.sum(successes == 0),
        }
        return {f"curriculum/{k}": float(n) / len(self.examples) for k, n in counts.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the memory as plain values, for a checkpoint."""
        visits = [(position, *visit) for position, visit in self.visits.items()]
        return {"visits": visits, "first_successes": self.first_successes, "begun": self.begun}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore the memory from a checkpoint."""
        self.visits = {position: _Visit(*visit) for position, *visit in saved["visits"]}
        self.first_successes = dict(saved["first_successes"])
        self.begun = dict(saved["begun"])

    def _teaches(self, success: float) -> bool:
        return 0 < success < self.settings.solved

    def _chance_to_keep(self, position: int) -> float:
        if visit := self.visits.get(position):
            return float(self._teaches(visit.success)) if visit.success else self.settings.revisit
        recent = self.first_successes.get(self.examples[position].task, [])
        # One more that teaches is counted, so that a few early ties decide little.
        tied = sum(not self._teaches(success) for success in recent) / (len(recent) + 1)
        return 1 - min(tied, self.settings.max_replay)

    def _partly_solved(
        self, task: str, count: int, index: int, rng: np.random.Generator
    ) -> list[int]:
        """Draw up to this many partly solved prompts that are in no unfinished batch."""
        busy = set().union(*self.begun.values())
        weights = {
            position: visit.success * (1 - visit.success) * max(index - visit.batch, 1)
            for position, visit in self.visits.items()
            if self._teaches(visit.success) and position not in busy
            if self.examples[position].task == task
        }
        if not weights:
            return []
        chances = np.array([*weights.values()]) / sum(weights.values())
        return list(map(int, rng.choice([*weights], min(count, len(weights)), False, chances)))
