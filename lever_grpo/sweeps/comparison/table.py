"""Comparing each arm with the baseline arm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Literal

import numpy as np

from lever_grpo.config.schema import Sweep
from lever_grpo.core.estimates import Estimate, mean_if_any
from lever_grpo.errors import UserError
from lever_grpo.sweeps.comparison.arms import Arm, arranged, group_into_arms
from lever_grpo.sweeps.comparison.curves import AXES, VALIDATION, Curve, curve_areas, curves_of
from lever_grpo.sweeps.comparison.design import Design
from lever_grpo.sweeps.comparison.effects import Effect, Grid, Interaction
from lever_grpo.sweeps.comparison.inference import (
    Answer,
    Difference,
    differences,
    estimate_mean,
    guarded,
    paired_seeds,
)
from lever_grpo.sweeps.comparison.names import LAST_RESORTS, differing_keys, factor_keys, typed_key
from lever_grpo.sweeps.comparison.options import Options
from lever_grpo.sweeps.comparison.runs import Run, finished_runs
from lever_grpo.sweeps.comparison.scores import HeldOutScores
from lever_grpo.sweeps.comparison.tuning import Tuning
from lever_grpo.sweeps.record import SweepRecord

_NO_OPTIONS = Options()


@dataclass(frozen=True)
class ArmResult:
    """One arm's line in a comparison. An arm with no finished run has no mean or difference."""

    arm: Arm
    baseline: Arm
    seed_means: dict[int, float]
    mean: Estimate | None
    difference: Difference | None  # from the baseline, and None for that arm
    is_comparable: bool = True  # whether it has the baseline's grader

    @property
    def has_lost_runs(self) -> bool:
        """Whether a run of this arm or of the baseline was stopped, or has crashed or not ended."""
        return bool(self.arm.lost or self.baseline.lost)

    @property
    def answer(self) -> Answer | Literal["baseline", "not comparable"]:
        """The arm's answer, with the doubt that lost runs cast on it."""
        if self.arm is self.baseline:
            return "baseline"
        if not self.is_comparable:
            return "not comparable"
        answer = self.difference.answer if self.difference else "unresolved"
        return guarded(answer, bool(self.arm.lost), bool(self.baseline.lost))


class Comparison:
    """Runs grouped into arms, each compared with a baseline arm on one held-out metric.

    `rows` has the baseline first: the arm that `settings` names, or else the first one that has a
    finished run. `sweeps` are the records of those that the runs are meant to be all of.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        settings: Sweep,
        options: Options = _NO_OPTIONS,
        sweeps: Sequence[SweepRecord] = (),
    ) -> None:
        self.excluded = {run.path: run.exclusion_reason for run in runs if run.exclusion_reason}
        self.runs = finished_runs(runs)
        ended = [run for run in runs if not run.exclusion_reason or run.is_lost]
        self.keys = differing_keys([run.flat_config for run in ended])
        self.options, self.sweeps = options, sweeps
        if settings.tune and (settings.split == "val" or options.at):
            raise UserError(
                "Tuning chooses by the validation rows, so they can't also judge. "
                f"Leave out --tune or {'--at' if options.at else '--split'}."
            )
        split = "test" if settings.tune else settings.split
        self.scores = scores = HeldOutScores(self.runs, split, settings.metric, options)
        self.second_scores = self._second_scores()
        self.all_arms = arms = group_into_arms(ended, scores.grader_of)
        planned = ({arm for arm, _ in sweep.jobs.values()} for sweep in sweeps)
        arm_count, candidates = max(map(len, [arms, *planned])), 1
        self.tuning: Tuning | None = None
        if settings.tune:
            whole_val = replace(options, set_name=None, task=scores.task)
            val = HeldOutScores(self.runs, "val", scores.metric, whole_val)
            self.tuning = Tuning(arms, settings.tune, val)
            arms = self.tuning.arms
            arm_count, candidates = len(arms), max(map(len, self.tuning.candidates.values()))
        self.arms = arranged(arms, options.renamed, options.order, settings.baseline)
        margin = settings.margin * scores.point
        self.design = Design(margin, arm_count - 1, settings.max_seeds, scores.sign, candidates)
        self._tables = {
            arm.name: {seed: scores.of(run) for seed, run in arm.runs.items()} for arm in self.arms
        }
        self.rows = self._compare()

    @cached_property
    def factors(self) -> list[str]:
        """The keys that tell the arms apart."""
        keys = factor_keys([arm.settings for arm in self.arms])
        return [key for key in keys if key not in LAST_RESORTS]

    @cached_property
    def grid(self) -> Grid | None:
        """The arms as a grid of their factors, if they are a complete one."""
        cells = {tuple(str(x.settings.get(key)) for key in self.factors): x for x in self.arms}
        if not self.factors or len(cells) < len(self.arms) or len(self._graders(*self.arms)) > 1:
            return None
        tables = {cell: self._tables[arm.name] for cell, arm in cells.items()}
        lost = [cell for cell, arm in cells.items() if arm.lost]
        grid = Grid(
            [*map(typed_key, self.factors)], tables, self.design, self.scores.possible, lost
        )
        return grid if grid.is_complete else None

    @cached_property
    def effects(self) -> list[Effect]:
        """The effects of the factors. Those of a single one are its arms' own differences."""
        if len(self.factors) != 1:
            return self.grid.effects() if self.grid else []
        [key], (base, *others) = self.factors, self.rows
        reference = str(base.arm.settings.get(key))
        return [
            Effect(typed_key(key), str(x.arm.settings.get(key)), reference, x.difference, x.answer)
            for x in others
            if x.difference
        ]

    @property
    def is_factorial(self) -> bool:
        """Whether there are effects of several factors, which then say more than the arms do."""
        return len(self.factors) > 1 and self.grid is not None

    @cached_property
    def interactions(self) -> list[Interaction]:
        """The interactions between two factors that are more than noise."""
        return self.grid.interactions(self.effects) if self.grid else []

    @cached_property
    def reference_levels(self) -> dict[str, float]:
        """The scores of the task's baselines, of the start and of pretraining, in the first arm."""
        return self.scores.before_last_stage([*self.arms[0].runs.values()])

    @cached_property
    def curves(self) -> dict[str, dict[int, dict[str, Curve]]]:
        """The curves of every finished or stopped run, by arm, seed and the curve's name."""
        return {
            arm.name: {seed: curves_of(run, self.scores) for seed, run in arm.ended.items()}
            for arm in self.arms
        }

    def finished_curves(self, arm: Arm, name: str) -> dict[int, Curve]:
        """Return the curve called `name` of each finished run of an arm that has it, by seed."""
        by_seed = self.curves[arm.name]
        return {seed: by_seed[seed][name] for seed in arm.runs if name in by_seed[seed]}

    @cached_property
    def areas(self) -> dict[str, dict[int, float]]:
        """The mean height of each finished run's validation curve, by arm and seed."""
        areas = curve_areas([self.finished_curves(arm, VALIDATION) for arm in self.arms])
        return {arm.name: by_seed for arm, by_seed in zip(self.arms, areas, strict=True)}

    @cached_property
    def area_differences(self) -> dict[str, Estimate]:
        """Each arm's gap in area from the baseline, on these validation examples.

        The curves hold only means, so the interval allows for seeds and for one changed example.
        """
        base, *others = self.rows
        if not (self.scores.shares_val and self.areas[base.arm.name]):
            return {}
        count = len(self.runs[0].read_predictions(self.runs[0].entries[-1], "val"))
        tables = {
            name: {seed: np.full(count, area) for seed, area in by_seed.items()}
            for name, by_seed in self.areas.items()
        }
        names = [row.arm.name for row in others if row.is_comparable and tables[row.arm.name]]
        arms = [tables[name] for name in names]
        found = differences(tables[base.arm.name], arms, self.design, self.scores.possible)
        return {x: gap.interval for x, gap in zip(names, found, strict=True) if gap.noise.seeds > 1}

    def spent(self, arm: Arm) -> dict[str, float | None]:
        """Return the mean samples, tokens and seconds that GRPO spent in an arm's finished runs."""
        runs = [run for run in arm.runs.values() if run.grpo_steps]
        return {x: mean_if_any(max(run.spent(x).values()) for run in runs) for x in AXES[1:]}

    def diagnostics(self, arm: Arm) -> dict[str, float | None]:
        """Return how much GRPO had to learn from and changed, over an arm's finished runs."""
        runs, base = arm.runs.values(), self.arms[0].runs

        def step_mean(key: str, tail: float = 1) -> float | None:
            """Return a metric's mean over the last `tail` fraction of every run's GRPO steps."""
            tails = [run.grpo_steps[int(len(run.grpo_steps) * (1 - tail)) :] for run in runs]
            return mean_if_any(step.get(key) for steps in tails for step in steps)

        stages = [run.summary_data["stages"].get("grpo", {}) for run in runs]
        moved = [stage.get("validations", [stage])[-1].get("weights_moved") for stage in stages]
        pairs = [(arm.runs[seed], base[other]) for seed, other in paired_seeds(arm.runs, base)]
        return {
            "live groups": step_mean("groups/live"),
            "advantage std": step_mean("advantage/std"),
            "final KL": step_mean("kl", tail=0.1),
            "weights moved": mean_if_any(moved),
            "same outputs": mean_if_any(self.scores.agreement(*pair) for pair in pairs),
        }

    def _second_scores(self) -> HeldOutScores | None:
        """Return the scores of the metric that is plotted against the first, if there is one."""
        if not self.options.against:
            return None
        splits = self.scores.splits
        options = replace(self.options, mode=None)
        return HeldOutScores(self.runs, None if splits[1:] else splits[0], options.against, options)

    def _compare(self) -> list[ArmResult]:
        possible, baseline, rows = self.scores.possible, self.arms[0], []
        tables = self._tables
        alike = [arm for arm in self.arms if len(self._graders(baseline, arm)) < 2]
        others = {arm.name: tables[arm.name] for arm in alike[1:] if arm.runs}
        found = differences(tables[baseline.name], [*others.values()], self.design, possible)
        by_name = dict(zip(others, found, strict=True))
        for arm, table in zip(self.arms, tables.values(), strict=True):
            seed_means = {seed: fmean(scores) for seed, scores in table.items()}
            mean = estimate_mean(np.array([*table.values()]), possible) if table else None
            difference = by_name.get(arm.name)
            rows.append(ArmResult(arm, baseline, seed_means, mean, difference, arm in alike))
        return rows

    def _graders(self, *arms: Arm) -> set[str | None]:
        return {self.scores.grader_of(run) for arm in arms for run in arm.runs.values()} - {None}
