"""The report's charts of a training stage's metrics."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from lever_grpo.runs.report.charts import Chart, make_chart, trade_off_chart
from lever_grpo.tasks.protocol import Task

_STEP_CHARTS = {  # a chart's title, and glob patterns for the metrics in it
    "pretrain": {"Loss": ["loss"], "Gradient norm": ["grad_norm"]},
    "grpo": {
        "Training reward": ["reward/mean", "reward/expected", "reward/best"],
        "Reward terms": ["reward/terms/*"],
        "Logged by the rewards": ["logged/*"],
        "Groups": ["groups/live", "groups/distinct"],
        "Advantages": ["advantage/*"],
        "Policy loss": ["loss/policy"],
        "KL from the reference": ["kl"],
        "Entropy": ["entropy"],
        "Length": ["length/mean", "length/max"],
        "In an episode": ["episode/*"],
        "Share of all prompts": ["curriculum/*"],
        "Gradient norm": ["grad_norm"],
        "Seconds for a step": ["time/step"],
    },
}
_TASK_CHARTS = {  # with a line for each task
    "Training reward": "reward/mean",
    "Live groups": "groups/live",
    "Entropy": "entropy",
    "Length": "length/mean",
}
Logged = Sequence[Mapping[str, Any]]


def stage_charts(
    stage: str, stage_summary: Mapping[str, Any], logged_steps: Logged, task: Task[Any]
) -> list[Chart]:
    """Return a stage's charts: of its validations, of its steps, and of each task in a mix."""
    steps = [step for step in logged_steps if step["stage"] == stage]
    keys = list(dict.fromkeys(key for step in steps for key in step))
    validations = stage_summary.get("validations", [])
    sampled = [name for first in validations[:1] for name in first if name.startswith("avg@")]
    scores = {name: name for name in ("reward", "accuracy", *sampled)}
    charts = [_chart("Validation", validations, "step", scores)]
    charts += [_chart(f"Validation {x}", validations, "step", {x: x}) for x in task.headline]
    charts += [trade_off_chart(*task.trade_off, validations)] if task.trade_off else []
    for title, patterns in _STEP_CHARTS[stage].items():
        matching = (key for key in keys if any(fnmatchcase(key, x) for x in patterns))
        lines = {key.rpartition("/")[2]: key for key in matching}
        charts.append(_chart(title, steps, "stage_step", lines))

    def by_task(metric: str) -> dict[str, str]:
        return {name: f"task/{name}/{metric}" for name in task.names}

    charts.append(_chart("Validation reward, by task", validations, "step", by_task("reward")))
    for title, metric in _TASK_CHARTS.items() if stage == "grpo" else ():
        charts.append(_chart(f"{title}, by task", steps, "stage_step", by_task(metric)))
    return list(filter(None, charts))


def _chart(title: str, logged: Logged, x: str, lines: Mapping[str, str]) -> Chart | None:
    """Chart the metrics that `lines` names by their labels, against the key `x`."""
    points = {name: [(row[x], row.get(key)) for row in logged] for name, key in lines.items()}
    return make_chart(title, points)
