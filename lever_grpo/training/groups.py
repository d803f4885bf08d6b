"""Where a GRPO step's groups come from: fresh rollouts with their rewards, or stored groups."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from lever_grpo.algorithm import is_live, overlong_penalty
from lever_grpo.config.algorithm import Adaptive
from lever_grpo.core.rollouts import OVERLONG, Example, Group, RewardResult, Rollout
from lever_grpo.core.seeds import derive_seed, random_for
from lever_grpo.episodes.runner import StartedGroup
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import console, ranks
from lever_grpo.training.metrics import Metrics, engine_metrics, group_metrics, staleness_metrics
from lever_grpo.training.plan import Batch, Epochs, Plan
from lever_grpo.training.success_memory import SuccessMemory

Timer = Callable[[str], AbstractContextManager[None]]


class _StartedBatch(NamedTuple):
    """A batch that is being sampled ahead. Each rank has the groups of its own share."""

    examples: list[Example]
    seeds: list[int]
    groups: list[StartedGroup]


class GroupCollector:
    """Plans GRPO's batches, and gets the rewarded groups of each.

    Ranks share the sampling and the rewards, and each ends up with every group. So advantages,
    denominators and the choice of what to resample are the same on all of them.
    """

    def __init__(self, context: RunContext, timed: Timer) -> None:
        self.context, self.task, self.config = context, context.task, context.config
        self.seed, self.settings = context.config.seed, context.config.grpo
        self.timed = timed
        self._ahead: dict[int, _StartedBatch] = {}  # by their index in the plan
        self.memory: SuccessMemory | None = None
        if isinstance(curriculum := self.config.curriculum, Adaptive):
            self.memory = SuccessMemory(curriculum, self.task.train, self.seed)

    @cached_property
    def stored_groups(self) -> list[Group]:
        """The task's stored groups, which offline GRPO trains on."""
        return self.task.stored_groups()

    def plan(self, success_rates: Sequence[float] | None) -> Plan:
        """Return the stage's batches: its epochs and then any online steps, up to `max_steps`."""
        settings, online = self.settings, self.settings.mode == "online"
        size, updates = settings.prompts_per_step, settings.updates_per_rollout
        limit = settings.max_steps and settings.max_steps // updates
        draw = partial(Epochs, size=size, seed=(self.seed, "grpo"), mix=self.config.tasks)
        epochs = draw(
            self.task.train if online else [group.example for group in self.stored_groups],
            epochs=settings.epochs,
            limit=limit,
            online=online,
            curriculum=self.config.curriculum,
            success_rates=success_rates,
        )
        more = min(settings.online_steps // updates, (limit or sys.maxsize) - len(epochs))
        if not more:
            return Plan([epochs])
        first = settings.epochs or 0
        fresh = draw(self.task.train, epochs=None, limit=more, first_epoch=first, online=True)
        return Plan([epochs, fresh])

    def collect(self, plan: Plan, index: int) -> tuple[list[Group], Metrics]:
        """Return a batch's groups and their metrics. Tied groups may be replaced."""
        batch = self._batch(plan, index)
        used = set(batch.positions)
        if not batch.online:
            groups = [self.stored_groups[i] for i in batch.positions]
        elif self.config.sampler.max_staleness:
            groups = self._sample_ahead(plan, index)
        else:
            groups = self.sample_groups(batch.examples, (index, 0))
        replaced, sampled = 0, list(groups)
        for attempt in range(1, self.settings.resample_rounds + 1):
            positions = self._replacements(groups, batch, used, (index, attempt))
            if not positions:
                break
            new_groups = self._groups_at(list(positions.values()), batch.online, (index, attempt))
            for slot, group in zip(positions, new_groups, strict=True):
                groups[slot] = group
            replaced += len(positions)
            sampled += new_groups
        metrics = group_metrics(groups)
        rollouts = [rollout for group in sampled for rollout in group.rollouts]
        metrics["count/samples"] = len(rollouts)
        metrics["count/tokens"] = sum(rollout.chosen_count for rollout in rollouts)
        if self.memory and batch.online:
            self.memory.remember(index, sampled)
            metrics |= self.memory.metrics()
        metrics |= {"epoch": batch.epoch, "online": int(batch.online), "groups/replaced": replaced}
        if batch.online:
            version = self.context.strategy.weights_version
            metrics |= staleness_metrics(groups, version, self.settings.updates_per_rollout)
        if self.config.task == "language":
            metrics |= engine_metrics(ranks.gather(self.context.sampler.take_throughput))
        return groups, metrics

    def success_rates(self) -> list[float]:
        """Return each training example's share of correct rollouts, stored or freshly sampled."""
        if self.settings.mode == "offline":
            return [group.success for group in self.stored_groups]
        examples, size = self.task.train, self.settings.prompts_per_step
        rates: list[float] = []
        with console.progress("Measuring difficulty", len(examples)) as advance:
            for start in range(0, len(examples), size):
                groups = self.sample_groups(examples[start : start + size], ("difficulty", start))
                rates += [group.success for group in groups]
                advance(len(groups))
        return rates

    def sample_groups(self, examples: Sequence[Example], seed_key: object) -> list[Group]:
        """Sample and reward a group for each example. All randomness follows from `seed_key`."""
        context, size = self.context, self.settings.full_group_size
        examples, seeds = self._prompts_and_seeds(examples, seed_key)

        def sample(share: Sequence[int]) -> list[list[Rollout]]:
            prompts = [examples[slot] for slot in share]
            own_seeds, on_group = [seeds[slot] for slot in share], self.task.early_scoring(None)
            return context.runner.rollouts(prompts, size, own_seeds, on_group=on_group)

        context.policy.keep_media(examples)
        with self.timed("sample"), context.sampling():
            rollouts = context.split_sampling(sample, range(len(examples)))
        return self._rewarded(examples, rollouts, seeds)

    def cancel_ahead(self) -> None:
        """Give up the batches that were begun ahead. A resumed run begins them again."""
        self._ahead.clear()
        self.context.runner.cancel_ahead()

    def _batch(self, plan: Plan, index: int) -> Batch:
        """Return a batch of the plan, as the adaptive curriculum has changed it."""
        batch = plan[index]
        if not (self.memory and batch.online):
            return batch
        positions = self.memory.choose(index, batch.positions)
        examples = [self.task.train[position] for position in positions]
        return Batch(examples, positions, batch.epoch, eligible=batch.eligible)

    def _sample_ahead(self, plan: Plan, index: int) -> list[Group]:
        """Begin the next `sampler.max_staleness` batches too, and return this one when it is done.

        Each group is trained on in its own batch, however soon it ends. Taking an earlier finisher
        in its place would leave more groups due at a later step than that step takes.
        """
        context = self.context
        end = min(index + 1 + self.config.sampler.max_staleness, len(plan))
        with self.timed("sample"), context.sampling():
            for later in range(index, end):
                if later not in self._ahead:
                    self._ahead[later] = self._start(plan, later)
            examples, seeds, groups = self._ahead.pop(index)
            context.policy.keep_media(examples)
            rollouts = context.split_sampling(
                lambda _: context.runner.loop.wait(groups, ahead=True), range(len(examples))
            )
        return self._rewarded(examples, rollouts, seeds)

    def _start(self, plan: Plan, index: int) -> _StartedBatch:
        examples, seeds = self._prompts_and_seeds(self._batch(plan, index).examples, (index, 0))
        among, size = self.context.sampler.sampling_ranks, self.settings.full_group_size
        share = ranks.share_of(examples, among), size, ranks.share_of(seeds, among)
        on_group = self.task.early_scoring(index * self.settings.updates_per_rollout)
        groups = self.context.runner.start_ahead(*share, index + 1, on_group)
        return _StartedBatch(examples, seeds, groups)

    def _rewarded(
        self, examples: list[Example], rollouts: list[list[Rollout]], seeds: list[int]
    ) -> list[Group]:
        def reward(share: Sequence[int]) -> list[list[RewardResult]]:
            prompts, groups = [examples[i] for i in share], [rollouts[i] for i in share]
            return self.task.compute_rewards(prompts, groups, [seeds[i] for i in share])

        with self.timed("reward"):
            # A group's environments and begun rewards are with the rank that sampled it.
            results = self.context.split_sampling(reward, range(len(examples)))
        if self.settings.overlong_share and self.config.task == "language":
            results = [list(map(self._penalised, *x)) for x in zip(rollouts, results, strict=True)]
        return [Group(*parts) for parts in zip(examples, rollouts, results, strict=True)]

    def _penalised(self, rollout: Rollout, result: RewardResult) -> RewardResult:
        """Add the penalty for an overlong answer to a training reward."""
        if result.reward is None:
            return result
        limit = self.context.policy.max_actions
        # An episode's observations count toward the limit too.
        penalty = overlong_penalty(
            len(rollout.actions), limit, self.settings.overlong_share * limit
        )
        terms = {**result.terms, OVERLONG: penalty}
        return replace(result, reward=result.reward + penalty, terms=terms)

    def _prompts_and_seeds(
        self, examples: Sequence[Example], seed_key: object
    ) -> tuple[list[Example], list[int]]:
        """Return the examples as they are shown this time, and the seed of each one's rollouts."""
        shown = [self.task.augment(example, (seed_key, i)) for i, example in enumerate(examples)]
        return shown, [derive_seed(self.seed, "sample", seed_key, i) for i in range(len(shown))]

    def _groups_at(self, positions: list[int], online: bool, seed_key: object) -> list[Group]:
        """Return fresh groups for these training examples, or else these stored groups."""
        if online:
            return self.sample_groups([self.task.train[i] for i in positions], seed_key)
        return [self.stored_groups[i] for i in positions]

    def _replacements(
        self, groups: list[Group], batch: Batch, used: set[int], seed_key: object
    ) -> dict[int, int]:
        """Map each tied group's slot to an unused example of its task, and add that to `used`."""
        rng, positions = random_for(self.seed, "resample", seed_key), {}
        for slot, group in enumerate(groups):
            if is_live(group.rewards):
                continue
            eligible = batch.eligible[group.example.task]
            drawn = rng.choice(eligible, min(len(eligible), len(used) + 1), replace=False).tolist()
            if unused := [position for position in drawn if position not in used]:
                positions[slot] = unused[0]
                used.add(unused[0])
        return positions
