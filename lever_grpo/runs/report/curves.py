"""Which of a stage's metrics the report draws."""

from collections.abc import Mapping, Sequence
from typing import Any

from lever_grpo.runs.report.charts import Chart, chart

_OF_STEPS = {  # a chart's title, and the metrics in it, or their common beginning
    "pretrain": {"Loss": ["loss"], "Gradient norm": ["grad_norm"]},
    "grpo": {
        "Training reward": ["reward/mean", "reward/expected"],
        "Reward terms": ["reward/terms/"],
        "Groups": ["groups/live", "groups/distinct"],
        "KL from the reference": ["kl"],
        "Entropy": ["entropy"],
        "Length": ["length/mean", "length/max"],
        "Gradient norm": ["grad_norm"],
        "Seconds for a step": ["time/step"],
    },
}


def curves(stage: str, about: Mapping[str, Any], lines: Sequence[Mapping[str, Any]]) -> list[Chart]:
    steps = [line for line in lines if line["stage"] == stage]
    keys = list(dict.fromkeys(key for step in steps for key in step))
    validations = about.get("validations", [])
    scores = {k: [(one["step"], one[k]) for one in validations] for k in ("reward", "accuracy")}
    charts = [chart("Validation", scores)]
    for title, wanted in _OF_STEPS[stage].items():
        own = [key for key in keys if any(_matches(key, one) for one in wanted)]
        drawn = {
            key.rpartition("/")[2]: [(step["stage_step"], step.get(key)) for step in steps]
            for key in own
        }
        charts.append(chart(title, drawn))
    return [one for one in charts if one]


def _matches(key: str, wanted: str) -> bool:
    return key.startswith(wanted) if wanted.endswith("/") else key == wanted
