"""report.html: what became of a run, on one page that needs no network."""

from collections.abc import Mapping
from typing import Any

from lever_grpo.config.keys import flatten
from lever_grpo.config.schema import Config
from lever_grpo.data.files import write_text
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.report.charts import Axis
from lever_grpo.runs.report.curves import curves
from lever_grpo.runs.report.examples import examples
from lever_grpo.runs.report.html import render
from lever_grpo.runs.results import Results, spelled
from lever_grpo.runs.settings_file import plain


def write_report(
    folder: RunFolder,
    config: Config,
    experiment: str | None,
    summary: Mapping[str, Any],
    results: Results,
) -> None:
    lines, task = folder.logged_steps(), results.task
    compared = [entry for entry in ("start", "pretrain", "grpo") if entry in results.test]
    page = render(
        "run.html",
        title=f"{experiment or config.task} · {folder.path.name}",
        summary=summary,
        verdict=verdict(summary, results),
        notes=results.verdict(),
        titles=results.titles,
        rows={k: [results.estimate(k, s) for s in ("accuracy", "reward")] for k in results.test},
        axis=Axis.around([0, 1]),
        headline=task.headline if task else (),
        curves={one["title"]: curves(k, one, lines) for k, one in results.stages.items()},
        compared=compared,
        examples=examples(task, [results.test[k] for k in compared]) if task and compared else [],
        settings=flatten(plain(config)),
    )
    write_text(folder.report, page)


def verdict(summary: Mapping[str, Any], results: Results) -> tuple[str, str]:
    """A tone, and one sentence."""
    if summary["status"] == "failed":
        return "bad", f"The run failed: {summary['error']}"
    if summary["status"] == "stopped":
        fault = summary["findings"][-1]
        return "bad", f"The doctor stopped the run for {fault['code']}. {fault['evidence']}"
    if "grpo" not in results.stages:
        return "plain", "GRPO was skipped, so this run says nothing about it."
    # Accuracy says nothing of a task whose reward has no such thing as correct.
    score = "accuracy" if any(one["accuracy"] for one in summary["eval"].values()) else "reward"
    if (gain := results.gain(score)) is None:
        return "plain", "GRPO did not help: validation preferred the weights from before it."
    change = f"test {score} changed by {spelled(gain, score)}"
    if not gain.is_clear:
        return "plain", f"GRPO's effect is within noise: {change}."
    tone, verb = ("good", "helped") if gain.mean > 0 else ("bad", "did harm")
    return tone, f"GRPO {verb}: {change}, which is more than noise."
