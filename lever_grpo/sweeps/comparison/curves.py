"""The curves of a comparison's runs over GRPO's steps, and the area under the validation curve."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from scipy import integrate, stats

from lever_grpo.core.estimates import Estimate
from lever_grpo.sweeps.comparison.arms import Run
from lever_grpo.sweeps.comparison.inference import paired_seeds
from lever_grpo.sweeps.comparison.scores import HeldOutScores

VALIDATION = "validation"
TRAINING_CURVES = {  # a curve's name and its metric: the first of these that a step has logged
    "training reward": ("reward/expected", "reward/mean"),
    "length": ("length/mean",),
    "entropy": ("entropy",),
    "KL": ("kl",),
    "live groups": ("groups/live",),
}


@dataclass(frozen=True)
class Curve:
    """One run's values of a metric. Each array is [points]."""

    steps: np.ndarray
    seconds: np.ndarray  # that GRPO's steps have taken so far, without validation
    values: np.ndarray


@dataclass(frozen=True)
class Band(Curve):
    """The mean curve of an arm's seeds, with their least and greatest value at each step."""

    low: np.ndarray
    high: np.ndarray


def curves_of(run: Run, scores: HeldOutScores) -> dict[str, Curve]:
    """Return the run's validation curve and training curves by name, without any that it lacks."""
    steps = [line["stage_step"] for line in run.grpo_steps]
    elapsed = accumulate(line.get("time/step", 0) for line in run.grpo_steps)
    seconds = dict(zip(steps, elapsed, strict=True))
    validations = run.summary_data.get("stages", {}).get("grpo", {}).get("validations", [])
    in_set = f"set/{scores.set_name}/{scores.metric}"
    points = {
        VALIDATION: [
            (x["step"], scores.scale * score)
            for x in validations
            if (score := x.get(in_set, x.get(scores.metric))) is not None
        ]
    }
    for name, keys in TRAINING_CURVES.items():
        logged = (
            [line[key] for key in keys if line.get(key) is not None] for line in run.grpo_steps
        )
        points[name] = [(step, x[0]) for step, x in zip(steps, logged, strict=True) if x]
    return {
        name: Curve(*np.array([(step, seconds.get(step, 0), y) for step, y in pairs], float).T)
        for name, pairs in points.items()
        if pairs
    }


def band(curves: Iterable[Curve], max_points: int = 60) -> Band | None:
    """Return the band of some seeds' curves. A long one is averaged down to `max_points` first."""
    by_step = defaultdict(list)
    if not (curves := list(curves)):
        return None
    all_steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    for window in np.array_split(all_steps, min(len(all_steps), max_points)):
        for curve in curves:
            if (inside := np.isin(curve.steps, window)).any():
                point = curve.seconds[inside].mean(), curve.values[inside].mean()
                by_step[window.mean()].append(point)
    rows = [
        (step, seconds.mean(), values.mean(), values.min(), values.max())
        for step, points in by_step.items()
        for seconds, values in [np.array(points).T]
    ]
    return Band(*np.array(rows).T)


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


def area_difference(
    arm: Mapping[int, float], baseline: Mapping[int, float], tail: float
) -> Estimate | None:
    """Estimate the gap between two arms' areas, with an interval that allows for seeds alone."""
    gaps = [arm[seed] - baseline[other] for seed, other in paired_seeds(arm, baseline)]
    if len(gaps) < 2:
        return None
    mean, error = float(np.mean(gaps)), float(stats.sem(gaps) * stats.t.isf(tail, len(gaps) - 1))
    return Estimate(mean, mean - error, mean + error)
