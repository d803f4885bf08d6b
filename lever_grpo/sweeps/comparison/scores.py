"""The held-out scores that judge a comparison's arms."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np

from lever_grpo.core.estimates import Estimate, by_set, is_share, score_range, scores_of
from lever_grpo.core.rollouts import Prediction
from lever_grpo.errors import UserError
from lever_grpo.sweeps.comparison.arms import Run

Rows = dict[tuple[str, int], Prediction]  # by split and example


class HeldOutScores:
    """One metric of the finished runs, on the examples that all of them have scored.

    Without a `split`, those are the test examples, and the validation ones too if they have chosen
    no run's checkpoint. A row without a score counts as wrong.
    Accuracy, avg@K and pass@K are in percentage points.
    """

    def __init__(
        self, runs: Sequence[Run], split: str | None, metric: str | None, set_name: str | None
    ) -> None:
        self.val_has_chosen = any(run.config["checkpoint"]["metric"] != "last" for run in runs)
        self.shares_val = not _differing_rows(runs, "val")
        pools_val = self.shares_val and not (self.val_has_chosen or set_name)
        self.splits = [split] if split else ["test", "val"] if pools_val else ["test"]
        self.set_name = set_name
        for first, second in _differing_rows(runs, self.splits[0]):
            raise UserError(f"{first} and {second} differ in their data, so they can't be paired.")
        self._rows = {run.path: self._read(run, run.entries[-1]) for run in runs}
        by_run = [[*rows.values()] for rows in self._rows.values()]
        self.metric = metric or _default_metric(runs, by_run)
        self.scale = 100 if is_share(self.metric) else 1
        self._scores = {path: self._scored(rows) for path, rows in self._rows.items()}
        self.examples = sorted(set.intersection(*map(set, self._scores.values())))
        if not self.examples:
            listed = ", ".join(dict.fromkeys(name for row in by_run[0] for name in row.scores))
            raise UserError(f"No example has {self.metric} in every run. The first has: {listed}.")
        seen = (score for run in runs for score in self.of(run))
        self.possible = (0.0, 100.0) if is_share(self.metric) else score_range(seen)

    def of(self, run: Run) -> np.ndarray:
        """Return the scores of a run's last stage, [examples]."""
        scores = self._scores[run.path]
        return self.scale * np.array([scores[key] for key in self.examples])

    def grader_of(self, run: Run) -> str | None:
        """Return the hash of what gave a run this metric, or None if that is not known."""
        return _grader(run, self.metric)

    def agreement(self, run: Run, other: Run) -> float:
        """Return the share of the examples on which two runs have the same greedy output."""
        rows, others = self._rows[run.path], self._rows[other.path]
        return fmean(rows[key].actions == others[key].actions for key in self.examples)

    def before_last_stage(self, runs: Sequence[Run]) -> dict[str, float]:
        """Return these runs' mean score of each task baseline, of the start and of pretraining."""
        levels = {}
        for entry in runs[0].entries[:-1]:
            by_run = [self._scored(self._read(run, entry)) for run in runs]
            if scores := [x[key] for x in by_run for key in self.examples if key in x]:
                stage = runs[0].summary_data["stages"].get(entry)
                levels[f"after {stage['title']}" if stage else entry] = self.scale * fmean(scores)
        return levels

    @property
    def unit(self) -> str:
        """The text that follows a value of the metric: " points" for a share, else nothing."""
        return " points" if is_share(self.metric) else ""

    def format(self, value: float, signed: bool = False) -> str:
        """Format a value of the metric, with one decimal for a share and three for others."""
        return f"{value:{'+' * signed}z.{1 if is_share(self.metric) else 3}f}"

    def format_estimate(self, estimate: Estimate, signed: bool = False) -> str:
        """Format an estimate as "mean (low to high)"."""
        values = estimate.mean, estimate.low, estimate.high
        mean, low, high = (self.format(value, signed) for value in values)
        return f"{mean} ({low} to {high})"

    def _scored(self, rows: Rows) -> dict[tuple[str, int], float]:
        """Return the metric's value for each of these rows that has one."""
        numbered = [replace(row, id=index) for index, row in enumerate(rows.values())]
        keys = list(rows)
        return {keys[index]: score for index, score in scores_of(numbered, self.metric).items()}

    def _read(self, run: Run, entry: str) -> Rows:
        """Return the predictions of a stage or baseline on the splits, or on the named set."""
        rows: Rows = {}
        for split in self.splits:
            predictions = run.read_predictions(entry, split)
            if not predictions and entry == run.entries[-1]:
                raise UserError(f"{run.path} has lost its predictions/{entry}.{split}.jsonl.")
            if predictions and self.set_name:
                if self.set_name not in (sets := by_set(predictions)):
                    known = ", ".join(sets) or "no named ones"
                    raise UserError(
                        f"There is no {split} set {self.set_name}. The runs have {known}."
                    )
                predictions = sets[self.set_name]
            rows |= {(split, row.id): row for row in predictions}
        return rows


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
