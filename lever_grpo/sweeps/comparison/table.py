"""Comparing each arm with the baseline arm."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal

import numpy as np

from lever_grpo.config.schema import Sweep
from lever_grpo.core.estimates import Estimate, mean_if_any
from lever_grpo.errors import UserError
from lever_grpo.sweeps.comparison.arms import (
    Arm,
    Run,
    differing_keys,
    finished_runs,
    group_into_arms,
)
from lever_grpo.sweeps.comparison.curves import VALIDATION, Curve, curve_areas, curves_of
from lever_grpo.sweeps.comparison.design import Design
from lever_grpo.sweeps.comparison.inference import (
    Answer,
    Difference,
    differences,
    estimate_mean,
    paired_seeds,
)
from lever_grpo.sweeps.comparison.scores import HeldOutScores
from lever_grpo.sweeps.record import SweepRecord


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
        """The arm's answer, unless leaving out the lost runs may have brought it about.

        The runs that were not lost flatter their arm. So an arm that lost any can only be found
        worse, and against such a baseline an arm can only be found better.
        """
        if self.arm is self.baseline:
            return "baseline"
        if not self.is_comparable:
            return "not comparable"
        answer = self.difference.answer if self.difference else "unresolved"
        if (self.arm.lost and answer != "worse") or (self.baseline.lost and answer != "better"):
            return "unresolved"
        return answer


class Comparison:
    """Runs grouped into arms, each compared with a baseline arm on one held-out metric.

    `rows` has the baseline first: the arm that `settings` names, or else the first one that has a
    finished run. `sweeps` are the records of those that the runs are meant to be all of.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        settings: Sweep,
        set_name: str | None = None,
        sweeps: Sequence[SweepRecord] = (),
    ) -> None:
        self.excluded = {run.path: run.exclusion_reason for run in runs if run.exclusion_reason}
        self.runs = finished_runs(runs)
        ended = [run for run in runs if not run.exclusion_reason or run.is_lost]
        self.keys = differing_keys([run.flat_config for run in ended])
        self.scores = HeldOutScores(self.runs, settings.split, settings.metric, set_name)
        arms = group_into_arms(ended, self.scores.grader_of)
        self.arms, self.sweeps = _baseline_first(arms, settings.baseline), sweeps
        planned = ({arm for arm, _ in sweep.jobs.values()} for sweep in sweeps)
        arm_count = max(map(len, [arms, *planned]))
        margin = settings.margin * self.scores.scale / 100
        self.design = Design(margin, arm_count - 1, settings.max_seeds)
        self.rows = self._compare()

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

    def _compare(self) -> list[ArmResult]:
        possible, baseline, rows = self.scores.possible, self.arms[0], []
        tables = {
            arm.name: {seed: self.scores.of(run) for seed, run in arm.runs.items()}
            for arm in self.arms
        }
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


def _baseline_first(arms: list[Arm], name: str | None) -> list[Arm]:
    """Move the arm called `name` to the front, or with no name the first that has finished."""
    names = [arm.name for arm in arms if arm.runs]
    if name is not None and name not in names:
        raise UserError(f"The baseline {name} is not one of the finished arms: {'; '.join(names)}.")
    return sorted(arms, key=lambda arm: arm.name != (name or names[0]))
