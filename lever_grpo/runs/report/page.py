"""A run's report.html: its results, findings, charts and examples, on a page that works offline."""

from collections.abc import Mapping, Sequence
from typing import Any

from lever_grpo.config.keys import flatten
from lever_grpo.config.schema import Config
from lever_grpo.core.estimates import format_score, mean_if_any
from lever_grpo.data.files import write_text
from lever_grpo.runs.completions import read_groups
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.report.charts import Axis
from lever_grpo.runs.report.curves import stage_charts
from lever_grpo.runs.report.examples import pick_examples, pick_groups
from lever_grpo.runs.report.html import render
from lever_grpo.runs.results import VERDICT_FINDINGS, Results, format_gain
from lever_grpo.runs.settings_file import config_to_dict

_LATEST_STEPS = 10


def write_report(
    folder: RunFolder,
    config: Config,
    experiment: str | None,
    summary: Mapping[str, Any],
    results: Results,
) -> None:
    """Write report.html into the run's folder, whether the run finished, stopped or failed."""
    steps, task, stages = folder.logged_steps(), results.task, results.stages.items()
    compared = [entry for entry in ("start", "pretrain", "grpo") if entry in results.test]
    predictions = [results.test[entry] for entry in compared]
    scores = results.scores
    rows = {entry: [results.estimate(entry, score) for score in scores] for entry in results.test}
    ends = [end for first, *_ in rows.values() for end in (first.low, first.high)]
    page = render(
        "run.html",
        title=f"{experiment or config.task} · {folder.path.name}",
        summary=summary,
        verdict=_verdict(summary, results),
        notes=results.verdict(),
        task_verdicts=results.task_verdicts(),
        titles=results.titles,
        scores=scores,
        rows=rows,
        format_score=format_score,
        axis=Axis.around([0, 1] if scores[0] == "accuracy" else [0, *ends]),
        headline=task.headline if task else (),
        curves=[(stage, stage_charts(name, stage, steps, task)) for name, stage in stages if task],
        breakdowns=results.breakdowns(),
        sampled_note=_sampled_note(steps, config) if scores[0] == "accuracy" else None,
        groups=pick_groups(task, read_groups(folder.completions)) if task else [],
        compared=compared,
        examples=pick_examples(task, predictions) if task and compared else [],
        settings=flatten(config_to_dict(config)),
    )
    write_text(folder.report, page)


def _sampled_note(steps: Sequence[Mapping[str, Any]], config: Config) -> str | None:
    """Say how often the latest training samples were right, which greedy scores can hide."""
    latest = [step for step in steps if step.get("online")][-_LATEST_STEPS:]
    if (share := mean_if_any(step["reward/correct"] for step in latest)) is None:
        return None
    note = (
        f"In the last {len(latest)} steps, {share:.1%} of the training samples were right, at "
        f"temperature {config.sampling.temperature:g}."
    )
    return note if config.eval.samples else f"{note} eval.samples=8 measures that on held-out data."


def _verdict(summary: Mapping[str, Any], results: Results) -> tuple[str, str]:
    """Return the report's headline on whether GRPO helped, as (CSS class, sentence)."""
    if summary["status"] == "failed":
        return "bad", f"The run failed: {summary['error']}"
    if summary["status"] == "paused":
        return "plain", "The run has reached trainer.max_time, and can be resumed."
    if summary["status"] == "stopped":
        finding = summary["findings"][-1]
        return "bad", f"The doctor stopped the run for {finding['code']}. {finding['evidence']}"
    for code, statement in VERDICT_FINDINGS.items():
        if code in results.warnings:
            return "bad", f"{statement}. {results.warnings[code]}"
    if "grpo" not in results.stages:
        return "plain", "GRPO was skipped, so this run says nothing about it."
    score = results.main_score
    if (gain := results.gain(score)) is None:
        return "plain", "GRPO did not help: validation preferred the weights from before it."
    change = f"test {score} changed by {format_gain(gain, score)}"
    if not gain.is_significant:
        return "plain", f"GRPO's effect is within noise: {change}."
    tone, verb = ("good", "helped") if gain.mean > 0 else ("bad", "did harm")
    lagging = [name for name, of_task in results.task_gains().items() if of_task.low <= 0]
    if lagging and gain.mean > 0:
        tone, verb = "warn", f"helped, but shows no gain on {' or '.join(lagging)}"
    return tone, f"GRPO {verb}: {change}, which is more than noise."
