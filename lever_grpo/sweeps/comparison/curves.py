"""The curves of a comparison's runs over GRPO's steps, and the area under the validation curve."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
from scipy import integrate

from lever_grpo.sweeps.comparison.runs import Axis, Run
from lever_grpo.sweeps.comparison.scores import HeldOutScores

AXES: tuple[Axis, ...] = get_args(Axis)
VALIDATION = "validation"
TRAINING_CURVES = {  # a curve's name and its metric: the first of these that the run has logged
    "training reward": ("reward/expected", "reward/mean"),
    "length": ("length/mean",),
    "entropy": ("entropy",),
    "KL": ("kl",),
    "live groups": ("groups/live",),
}


@dataclass(frozen=True)
class Curve:
    """One run's values of a metric, and what GRPO had spent by then. Each array is [points]."""

    steps: np.ndarray
    samples: np.ndarray
    tokens: np.ndarray  # that the policy chose
    seconds: np.ndarray  # without validation
    values: np.ndarray


@dataclass(frozen=True)
class Band(Curve):
    """The mean curve of an arm's seeds, with their least and greatest value at each step."""

    low: np.ndarray
    high: np.ndarray


def curves_of(run: Run, scores: HeldOutScores) -> dict[str, Curve]:
    """Return the run's validation curve and training curves by name, without any that it lacks."""
    fold = abs if scores.known_direction == "zero" else float
    points = {
        VALIDATION: [
            (x["step"], fold(scores.scale * score))
            for x in run.validations
            if (score := x.get(scores.key, None if scores.task else x.get(scores.metric)))
            is not None
        ]
    }
    for name, keys in TRAINING_CURVES.items():
        own = [f"task/{scores.task}/{key}" for key in keys] if scores.task else []
        logged = (key for key in (*own, *keys) for x in run.grpo_steps if x.get(key) is not None)
        key = next(logged, "")
        points[name] = [(x["stage_step"], x[key]) for x in run.grpo_steps if x.get(key) is not None]
    spent = [run.spent(axis) for axis in AXES[1:]]
    tables = {
        name: [(step, *(by_step.get(step, 0) for by_step in spent), y) for step, y in pairs]
        for name, pairs in points.items()
    }
    return {name: Curve(*np.array(table, float).T) for name, table in tables.items() if table}


def band(curves: Iterable[Curve], max_points: int = 60) -> Band | None:
    """Return the band of some seeds' curves. A long one is averaged down to `max_points` first."""
    if not (curves := list(curves)):
        return None
    all_steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    starts = [part[0] for part in np.array_split(all_steps, min(len(all_steps), max_points))]
    means = np.full((len(curves), len(AXES) + 1, len(starts)), np.nan)  # [seeds, fields, points]
    for of_seed, curve in zip(means, curves, strict=True):
        windows = np.searchsorted(starts, curve.steps, "right") - 1
        counts = np.bincount(windows, minlength=len(starts))
        sums = [np.bincount(windows, field, len(starts)) for field in vars(curve).values()]
        np.divide(sums, counts, out=of_seed, where=counts > 0)
    values = means[:, -1]
    return Band(*[*np.nanmean(means, 0), np.nanmin(values, 0), np.nanmax(values, 0)])


def curve_areas(arms: Sequence[Mapping[int, Curve]]) -> list[dict[int, float]]:
    """Return the mean height of each arm's validation curve by seed, which rewards fast learning.

    It is taken over the steps that all the curves cover. If none has a point between its two ends,
    there are no areas, since they would only repeat the final scores.
    """
    curves = [curve for arm in arms for curve in arm.values() if len(curve.steps) > 1]
    if not any(len(curve.steps) > 2 for curve in curves):
        return [{} for _ in arms]
    first, last = max(x.steps[0] for x in curves), min(x.steps[-1] for x in curves)
    steps = np.arange(first, last + 1)
    return [
        {
            seed: integrate.trapezoid(np.interp(steps, curve.steps, curve.values)) / (last - first)
            for seed, curve in arm.items()
            if len(curve.steps) > 1 and first < last
        }
        for arm in arms
    ]
