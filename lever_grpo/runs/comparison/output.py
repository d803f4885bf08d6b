"""A comparison in the terminal, and as CSV, Markdown, a plot and a page."""

import csv
import io
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from lever_grpo.data.files import write_text
from lever_grpo.runs.comparison.arms import Arm
from lever_grpo.runs.comparison.table import Comparison, Row
from lever_grpo.runs.report.charts import Axis, Chart, chart
from lever_grpo.runs.report.html import render
from lever_grpo.runs.settings_file import FORMAT_VERSION

_CURVES = {
    "Training reward": ("reward/expected", "reward/mean"),
    "KL from the reference": ("kl",),
    "Entropy": ("entropy",),
}


def show(comparison: Comparison) -> None:
    # A line that the terminal has to wrap reads better than a cell that is cut up.
    cells, console = (
        _cells(comparison),
        Console(markup=False, highlight=False, emoji=False, width=999),
    )
    headers = [*cells[0]]
    for chosen in (headers[:6], [headers[0], *headers[6:]]):  # two tables, to fit a terminal
        table = Table(*chosen, box=box.SIMPLE_HEAD)
        for row in cells:
            table.add_row(*(row[name] for name in chosen))
        console.print(table)
    console.print("\n".join([*comparison.notes, "", comparison.verdict]), soft_wrap=True)


def write(comparison: Comparison, folder: Path) -> Path:
    """Gives the page."""
    cells, gains = _cells(comparison), [row.gain for row in comparison.rows if row.gain]
    axis = Axis.around([0, *(end for gain in gains for end in (gain.low, gain.high))])
    values = {"comparison": comparison, "axis": axis, "cells": cells}
    texts = {
        "csv": _csv(records(comparison)),
        "md": _markdown(comparison, cells),
        "svg": render("differences.svg", **values),
        "html": render("comparison.html", **values, title=folder.name, curves=_curves(comparison)),
    }
    for suffix, text in texts.items():
        write_text(folder / f"comparison.{suffix}", text)
    return folder / "comparison.html"


def records(comparison: Comparison) -> list[dict[str, Any]]:
    """A row of plain values for each arm."""
    return [
        {
            "arm": row.arm.name,
            "seeds": len(row.arm.runs),
            "metric": comparison.metric,
            "split": comparison.split,
            **{end: getattr(row.mean, end) for end in ("mean", "low", "high")},
            "difference": row.gain and row.gain.mean,
            **{f"difference_{end}": getattr(row.gain, end, None) for end in ("low", "high")},
            "detectable": row.gain and row.gain.detectable,
            "reading": row.reading,
            **{name.lower().replace(" ", "_"): value for name, value in row.signs.items()},
            "findings": _findings(row.arm),
            "format_version": FORMAT_VERSION,
        }
        for row in comparison.rows
    ]


def _cells(comparison: Comparison) -> list[dict[str, str]]:
    def of(row: Row) -> dict[str, str]:
        return {
            "arm": row.arm.name,
            "seeds": str(len(row.arm.runs)),
            comparison.metric: comparison.spelled(row.mean),
            "difference": comparison.spelled(row.gain, signed=True) if row.gain else "",
            "reading": row.reading,
            "could see": comparison.number(row.gain.detectable) if row.gain else "",
            **{k: "" if v is None else f"{v:.2g}" for k, v in row.signs.items()},
            "findings": _findings(row.arm),
        }

    return list(map(of, comparison.rows))


def _findings(arm: Arm) -> str:
    codes = {one["code"] for run in arm.runs.values() for one in run.outcome.get("findings", [])}
    return " ".join(sorted(codes))


def _csv(rows: list[dict[str, Any]]) -> str:
    def harmless(value: Any) -> Any:
        """A spreadsheet would run text that begins like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith((*"=+-@\t\r",)) else value

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([rows[0], *(map(harmless, row.values()) for row in rows)])
    return text.getvalue()


def _markdown(comparison: Comparison, cells: list[dict[str, str]]) -> str:
    rows = [[*cells[0]], ["---"] * len(cells[0]), *(row.values() for row in cells)]
    table = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n\n".join([f"**{comparison.verdict}**", "\n".join(table), *comparison.notes]) + "\n"


def _curves(comparison: Comparison) -> list[Chart]:
    def line(arm: Arm, keys: tuple[str, ...]) -> list[tuple[float, float]]:
        by_step = defaultdict(list)
        for step in (step for run in arm.runs.values() for step in run.grpo_steps):
            if known := [step[key] for key in keys if step.get(key) is not None]:
                by_step[step["stage_step"]].append(known[0])
        return [(step, fmean(values)) for step, values in by_step.items()]

    charts = [
        chart(title, {row.arm.name: line(row.arm, keys) for row in comparison.rows}, most=40)
        for title, keys in _CURVES.items()
    ]
    return [one for one in charts if one]
