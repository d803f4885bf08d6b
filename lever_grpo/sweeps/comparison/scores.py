"""The held-out scores that judge a comparison's arms."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lever_grpo.core.directions import Direction, direction_of
from lever_grpo.core.estimates import Estimate, by_set, is_share, score_range, scores_of
from lever_grpo.core.rollouts import Prediction
from lever_grpo.errors import UserError
from lever_grpo.sweeps.comparison import jackknife
from lever_grpo.sweeps.comparison.budget import Point, equal_budget, points_at
from lever_grpo.sweeps.comparison.options import Options
from lever_grpo.sweeps.comparison.runs import Run

Rows = dict[tuple[str, int], Prediction]  # by split and example
Values = dict[tuple[str, int], float]  # likewise, or by the jackknife's block


class HeldOutScores:
    """One metric of the finished runs, on the examples that all of them have scored.

    Without a `split`, those are the test examples, and the validation ones too if they have chosen
    nothing. A row without a score counts as wrong. Shares are in percentage points. A metric that
    is best at 0 is given as each run's distance from 0.
    """

    def __init__(
        self, runs: Sequence[Run], split: str | None, metric: str | None, options: Options
    ) -> None:
        self.set_name, self.task, self.at = options.set_name, options.task, options.at
        if prefixed := re.fullmatch("(task|set)/([^/]+)/(.+)", metric or ""):
            kind, name, metric = prefixed.groups()
            self.task = name if kind == "task" else self.task
            self.set_name = name if kind == "set" else self.set_name
        self.val_has_chosen = any(run.config["checkpoint"]["metric"] != "last" for run in runs)
        has_val = not any(run.is_evaluation for run in runs)
        self.shares_val = has_val and not _differing_rows(runs, "val")
        pools_val = self.shares_val and not (self.val_has_chosen or self.set_name)
        self.splits = [split] if split else ["test", "val"] if pools_val else ["test"]
        self.budget = equal_budget(runs, self.at, split) if self.at else None
        if self.at:
            self.splits, self.val_has_chosen = ["val"], False
        for first, second in _differing_rows(runs, self.splits[0]):
            raise UserError(f"{first} and {second} differ in their data, so they can't be paired.")

        self._rows = {run.path: self._read(run, run.entries[-1]) for run in runs}
        by_run = [[*rows.values()] for rows in self._rows.values()]
        self.row_count = len(by_run[0])
        self.metric = metric or _default_metric(runs, by_run)
        self.scale = 100 if is_share(self.metric) else 1
        self.is_mean = any(self.metric in row.scores for rows in by_run for row in rows)
        self.allows_for_examples = True
        self.known_direction = options.mode or _direction(runs[0], self.metric)
        self._scores = {run.path: self._judged(run) for run in runs}
        self.examples = sorted(set.intersection(*map(set, self._scores.values())))
        if not self.examples:
            listed = ", ".join(runs[0].summary_data["eval"][runs[0].entries[-1]])
            raise UserError(
                f"The runs have no held-out scores of {self.metric} in common. "
                f"The first run has: {listed}."
            )
        self.possible = (-math.inf, math.inf)
        if self.is_mean:
            self.row_count = len(self.examples)
            seen = (score for run in runs for score in self.of(run))
            self.possible = (0.0, 100.0) if is_share(self.metric) else score_range(seen)

    @property
    def sign(self) -> int:
        """The metric's direction as a factor: 1 if more is better, and -1 if less is."""
        return -1 if self.known_direction in ("min", "zero") else 1

    @property
    def point(self) -> float:
        """The size of one point of a margin. A bias score runs to 100, as a share does."""
        return 1 if is_share(self.metric) or self.metric.endswith("/bias") else 0.01

    @property
    def key(self) -> str:
        """The metric's name in a run's summary, with that of any task or set."""
        return self._prefix * self.is_mean + self.metric

    @property
    def _prefix(self) -> str:
        if self.task:
            return f"task/{self.task}/"
        return f"set/{self.set_name}/" if self.set_name else ""

    @property
    def title(self) -> str:
        """The metric's name for people."""
        name = f"|{self.metric}|" if self.known_direction == "zero" else self.metric
        return f"{name} on {self.task}" if self.task else name

    def of(self, run: Run) -> np.ndarray:
        """Return the scores of a run's last stage, or those at the budget, [examples]."""
        scores = self._scores[run.path]
        return self.scale * np.array([scores[key] for key in self.examples])

    def grader_of(self, run: Run) -> str | None:
        """Return the hash of what gave a run this metric, or None if that is not known."""
        return _grader(run, self.metric)

    def agreement(self, run: Run, other: Run) -> float:
        """Return the share of the examples on which two runs have the same greedy output."""
        rows, others = self._rows[run.path], self._rows[other.path]
        return fmean(rows[key].actions == others[key].actions for key in rows if key in others)

    def before_last_stage(self, runs: Sequence[Run]) -> dict[str, float]:
        """Return these runs' mean score of each task baseline, of the start and of pretraining."""
        levels = {}
        for entry in runs[0].entries[:-1]:
            by_run = [self._values(run, Point(entry)) for run in runs]
            if scores := [x[key] for x in by_run for key in self.examples if key in x]:
                stage = runs[0].summary_data["stages"].get(entry)
                levels[f"after {stage['title']}" if stage else entry] = self.scale * fmean(scores)
        return levels

    @property
    def unit(self) -> str:
        """The text that follows a value of the metric."""
        return " points" if self.point == 1 else ""

    def format(self, value: float, signed: bool = False) -> str:
        """Format a value of the metric, with one decimal for points and three for others."""
        return f"{value:{'+' * signed}z.{1 if self.point == 1 else 3}f}"

    def format_estimate(self, estimate: Estimate, signed: bool = False) -> str:
        """Format an estimate as "mean (low to high)"."""
        values = estimate.mean, estimate.low, estimate.high
        mean, low, high = (self.format(value, signed) for value in values)
        return f"{mean} ({low} to {high})"

    def _judged(self, run: Run) -> Values:
        """Return the values that judge a run, which at a budget lie between two validations."""
        if not (self.at and self.budget):
            return self._values(run, Point(run.entries[-1]))
        points = points_at(run, self.at, self.budget)
        has_rows = self.is_mean and all(self._read(run, x.entry) for x in points)
        parts = [self._values(run, x) if has_rows else self._from_mean(run, x) for x in points]
        return {
            key: sum(x.weight * part[key] for x, part in zip(points, parts, strict=True))
            for key in parts[0]
            if key in parts[-1]
        }

    def _values(self, run: Run, point: Point) -> Values:
        """Return the metric's value for each row that has one, or for each block of rows."""
        is_last = point.entry == run.entries[-1]
        rows = self._rows[run.path] if is_last else self._read(run, point.entry)
        if self.is_mean:
            numbered = [replace(row, id=index) for index, row in enumerate(rows.values())]
            keys = list(rows)
            return self._folded({keys[i]: x for i, x in scores_of(numbered, self.metric).items()})
        metrics, predictions = (
            jackknife.metrics_of(run.config["data"].get("kind")),
            [*rows.values()],
        )
        if not (metrics and predictions and self.metric in metrics(predictions)):
            return self._from_mean(run, point)
        values = jackknife.pseudo_values(metrics, self.metric, predictions)
        return self._folded({("block", i): x for i, x in enumerate(values.tolist())})

    def _from_mean(self, run: Run, point: Point) -> Values:
        """Give every row its split's stored mean, for want of the rows' own values."""
        values = {}
        for split, row in self._rows[run.path]:
            by_entry = run.summary_data.get("eval" if split == "test" else "val", {})
            metrics = point.metrics or by_entry.get(point.entry, {})
            if (mean := metrics.get(self._prefix + self.metric)) is not None:
                values[split, row] = mean
        self.allows_for_examples &= not values
        return self._folded(values)

    def _folded(self, values: Values) -> Values:
        """Turn the values round if their mean is below the 0 that is best."""
        is_below = self.known_direction == "zero" and sum(values.values()) < 0
        return {key: -value for key, value in values.items()} if is_below else values

    def _read(self, run: Run, entry: str) -> Rows:
        """Return the predictions of a stage or baseline on the splits, or on one set or task."""
        rows: Rows = {}
        for split in self.splits:
            predictions = run.read_predictions(entry, split)
            if not predictions and entry == run.entries[-1]:
                raise UserError(f"{run.path} has no predictions/{entry}.{split}.jsonl.")
            if predictions and self.set_name:
                if self.set_name not in (sets := by_set(predictions)):
                    known = ", ".join(sets) or "no named ones"
                    raise UserError(
                        f"There is no {split} set {self.set_name}. The runs have {known}."
                    )
                predictions = sets[self.set_name]
            tasks = sorted({row.task for row in predictions})
            if predictions and self.task not in (None, *tasks):
                raise UserError(f"There is no task {self.task}. The runs have {', '.join(tasks)}.")
            rows |= {(split, row.id): row for row in predictions if self.task in (None, row.task)}
        return rows


def _direction(run: Run, metric: str) -> Direction | None:
    """Return a metric's direction by its name, or else by what the run was told of it."""
    checkpoint, reward = run.config["checkpoint"], run.config["reward"]
    told: Any = checkpoint["mode"] if checkpoint["metric"] == metric else "auto"
    known = direction_of(metric, reward.get("functions", ()), reward.get("weights"))
    return known or (None if told == "auto" else told)


def _differing_rows(runs: Sequence[Run], split: str) -> list[tuple[Path, Path]]:
    """Return a pair of runs whose rows of this split differ, or none if all have the same."""
    if all(run.identity for run in runs):
        by_rows = {run.identity[split]: run.path for run in runs}
    else:
        by_rows = {run.summary_data["data_fingerprint"]: run.path for run in runs}
    return [*pairwise(by_rows.values())][:1]


def _grader(run: Run, metric: str) -> str | None:
    by_sampling = "reward" if metric.startswith("reward@") else "accuracy"
    return run.identity.get(by_sampling if "@" in metric else metric)


def _default_metric(runs: Sequence[Run], by_run: Sequence[list[Prediction]]) -> str:
    """Return the first of avg@K, accuracy, reward and its terms that all runs have graded alike.

    The first two say nothing of a task whose reward never calls an answer correct.
    """
    first, *others = (dict.fromkeys(x for row in rows for x in row.scores) for rows in by_run)
    shared = [name for name in first if all(name in names for names in others)]
    candidates = ["reward", *(name for name in shared if name.startswith("terms/"))]
    if any(any(scores_of(rows, "accuracy").values()) for rows in by_run):
        sampled = [name for name in shared if name.startswith("avg@")]
        candidates = [*sampled, "accuracy", *candidates]
    alike = (x for x in candidates if len({_grader(run, x) for run in runs} - {None}) < 2)
    return next(alike, candidates[0])
