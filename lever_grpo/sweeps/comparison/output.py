"""Printing a comparison, and writing its page, tables and figures."""

import base64
import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from urllib.parse import quote

from lever_grpo.data.files import atomic_write, write_text
from lever_grpo.runs.report.html import render
from lever_grpo.runtime import console
from lever_grpo.sweeps.comparison import formats, records, statements
from lever_grpo.sweeps.comparison.figures import DRAWINGS, render_figures
from lever_grpo.sweeps.comparison.table import Comparison
from lever_grpo.sweeps.comparison.verdict import verdict


def show(comparison: Comparison, identical_arms: Sequence[str]) -> None:
    """Print the comparison's tables, notes and verdict in the terminal."""
    for cells in _tables(comparison):
        console.show_table([[*cells[0]], *([*row.values()] for row in cells)], numeric=False)
    lines = [*_notes(comparison, identical_arms), "", verdict(comparison)]
    console.show("\n".join(lines))


def write(comparison: Comparison, identical_arms: Sequence[str], folder: Path) -> Path:
    """Write the files called comparison* into `folder`, and return the path of the page."""
    headline, method = verdict(comparison), statements.method(comparison)
    warnings, figures = statements.warnings(comparison), render_figures(comparison)
    results, training = records.result_cells(comparison), records.training_cells(comparison)
    for_paper = [{key: row[key] for key in row if key != "needs about"} for row in results]
    notes = _notes(comparison, identical_arms)
    page = render(
        "comparison.html",
        title=folder.name,
        verdict=headline,
        warnings=[*warnings, *identical_arms],
        advice=statements.advice(comparison),
        method=method,
        effects=records.effect_cells(comparison),
        interactions=statements.interactions(comparison),
        reports=_report_links(comparison, folder),
        results=results,
        training=training,
        figures={name: base64.b64encode(files["svg"]).decode() for name, files in figures.items()},
    )
    texts = {
        "comparison.csv": formats.to_csv(records.arm_records(comparison)),
        "comparison_effects.csv": formats.to_csv(
            records.effect_records(comparison), records.EFFECT_COLUMNS
        ),
        "comparison_seeds.csv": formats.to_csv(records.seed_records(comparison)),
        "comparison_curves.csv": formats.to_csv(records.curve_records(comparison)),
        "comparison.md": formats.to_markdown(headline, _tables(comparison), notes),
        "comparison.tex": formats.to_latex(for_paper, statements.caption(comparison)),
        "comparison.html": page,
    }
    for name, text in texts.items():
        write_text(folder / name, text)
    for name, suffix in product(DRAWINGS, ("svg", "pdf")):
        stem = "comparison" if name == "differences" else f"comparison_{name}"
        if name in figures:
            with atomic_write(folder / f"{stem}.{suffix}") as temporary:
                temporary.write_bytes(figures[name][suffix])
        else:  # an earlier comparison's would pass for this one's
            (folder / f"{stem}.{suffix}").unlink(missing_ok=True)
    return folder / "comparison.html"


def _tables(comparison: Comparison) -> list[records.Cells]:
    makers = records.effect_cells, records.result_cells, records.training_cells
    return [cells for make in makers if (cells := make(comparison))]


def _report_links(comparison: Comparison, folder: Path) -> dict[str, dict[int, str]]:
    """Return the address of each run's own report from the page's folder, by arm and seed."""
    links = {
        arm.name: {
            seed: quote(os.path.relpath(run.report, folder.resolve()))
            for seed, run in arm.ended.items()
            if run.report.exists()
        }
        for arm in (comparison.all_arms if comparison.tuning else comparison.arms)
    }
    return {name: by_seed for name, by_seed in links.items() if by_seed}


def _notes(comparison: Comparison, identical_arms: Sequence[str]) -> list[str]:
    warnings = [*statements.warnings(comparison), *identical_arms]
    warnings += statements.interactions(comparison)
    return [*statements.method(comparison), *warnings, *statements.advice(comparison)]
