"""Intervals for a task's metrics that are no mean over examples, such as BBQ's bias score."""

import importlib
from collections.abc import Callable, Sequence

import numpy as np

from lever_grpo.core.rollouts import Prediction

Metrics = Callable[[Sequence[Prediction]], dict[str, float]]
BLOCKS = 100
_MODULES = {  # by `data.kind`
    "fairness_hallucination": "fairness_hallucination.bias",
    "negative_points": "negative_points",
    "refine_mask": "negative_points",
}


def metrics_of(kind: str | None) -> Metrics | None:
    """Return the function of a built-in task's own metrics, if it has any. This imports torch."""
    if kind not in _MODULES:
        return None
    metrics: Metrics = importlib.import_module(f"lever_grpo.tasks.{_MODULES[kind]}").metrics
    return metrics


def pseudo_values(metrics: Metrics, name: str, rows: Sequence[Prediction]) -> np.ndarray:
    """Return a value for each block of rows, [blocks], to be treated as examples' scores.

    Their mean is the metric, and their variance gives its error by Tukey's jackknife.
    """
    whole, blocks = metrics(rows)[name], min(BLOCKS, len(rows))
    others = ([row for i, row in enumerate(rows) if i % blocks != block] for block in range(blocks))
    without = np.array([metrics(rest).get(name, whole) if rest else whole for rest in others])
    return whole + (blocks - 1) * (without.mean() - without)
