"""The report's charts of a training stage's metrics."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from lever_grpo.runs.report.charts import Chart, make_chart

_STEP_CHARTS = {  # a chart's title, and glob patterns for the metrics in it
    "pretrain": {"Loss": ["loss"], "Gradient norm": ["grad_norm"]},
    "grpo": {
        "Training reward": ["reward/mean", "reward/expected"],
        "Reward terms": ["reward/terms/*"],
        "Groups": ["groups/live", "groups/distinct"],
        "KL from the reference": ["kl"],
        "Entropy": ["entropy"],
        "Length": ["length/mean", "length/max"],
        "In an episode": ["episode/*"],
        "Gradient norm": ["grad_norm"],
        "Seconds for a step": ["time/step"],
    },
}


def stage_charts(
    stage: str, stage_summary: Mapping[str, Any], logged_steps: Sequence[Mapping[str, Any]]
) -> list[Chart]:
    """Return a stage's charts by step: its validation scores, then the metrics that it logged."""
    steps = [step for step in logged_steps if step["stage"] == stage]
    keys = list(dict.fromkeys(key for step in steps for key in step))
    validations = stage_summary.get("validations", [])
    sampled = [name for first in validations[:1] for name in first if name.startswith("avg@")]
    scores = {
        name: [(validation["step"], validation.get(name)) for validation in validations]
        for name in ("reward", "accuracy", *sampled)
    }
    charts = [make_chart("Validation", scores)]
    for title, patterns in _STEP_CHARTS[stage].items():
        lines = {
            key.rpartition("/")[2]: [(step["stage_step"], step.get(key)) for step in steps]
            for key in keys
            if any(fnmatchcase(key, pattern) for pattern in patterns)
        }
        charts.append(make_chart(title, lines))
    return list(filter(None, charts))
