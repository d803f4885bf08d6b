"""Printing a comparison, and writing its page, tables and figures."""

import base64
from collections.abc import Sequence
from pathlib import Path

from lever_grpo.data.files import atomic_write, write_text
from lever_grpo.runs.report.html import render
from lever_grpo.runtime import console
from lever_grpo.sweeps.comparison import formats, records, statements
from lever_grpo.sweeps.comparison.figures import render_figures
from lever_grpo.sweeps.comparison.table import Comparison


def show(comparison: Comparison, identical_arms: Sequence[str]) -> None:
    """Print the comparison's tables, notes and verdict in the terminal."""
    for cells in (records.result_cells(comparison), records.training_cells(comparison)):
        console.show_table([[*cells[0]], *([*row.values()] for row in cells)], numeric=False)
    lines = [*_notes(comparison, identical_arms), "", statements.verdict(comparison)]
    console.show("\n".join(lines))


def write(comparison: Comparison, identical_arms: Sequence[str], folder: Path) -> Path:
    """Write the files called comparison* into `folder`, and return the path of the page."""
    verdict, method = statements.verdict(comparison), statements.method(comparison)
    warnings, figures = statements.warnings(comparison), render_figures(comparison)
    results, training = records.result_cells(comparison), records.training_cells(comparison)
    margin = f"{comparison.design.margin:g}{comparison.scores.unit}"
    caption = " ".join([method[0], f"The margin is {margin}.", *warnings])
    for_paper = [{key: row[key] for key in row if key != "needs about"} for row in results]
    notes = _notes(comparison, identical_arms)
    page = render(
        "comparison.html",
        title=folder.name,
        verdict=verdict,
        warnings=[*warnings, *identical_arms],
        advice=statements.advice(comparison),
        method=method,
        results=results,
        training=training,
        figures={name: base64.b64encode(files["svg"]).decode() for name, files in figures.items()},
    )
    texts = {
        "comparison.csv": formats.to_csv(records.arm_records(comparison)),
        "comparison_seeds.csv": formats.to_csv(records.seed_records(comparison)),
        "comparison_curves.csv": formats.to_csv(records.curve_records(comparison)),
        "comparison.md": formats.to_markdown(verdict, [results, training], notes),
        "comparison.tex": formats.to_latex(for_paper, caption),
        "comparison.html": page,
    }
    for name, text in texts.items():
        write_text(folder / name, text)
    for name, files in figures.items():
        stem = "comparison" if name == "differences" else f"comparison_{name}"
        for suffix, content in files.items():
            with atomic_write(folder / f"{stem}.{suffix}") as temporary:
                temporary.write_bytes(content)
    return folder / "comparison.html"


def _notes(comparison: Comparison, identical_arms: Sequence[str]) -> list[str]:
    warnings = [*statements.warnings(comparison), *identical_arms]
    return [*statements.method(comparison), *warnings, *statements.advice(comparison)]
