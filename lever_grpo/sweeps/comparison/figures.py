"""A comparison's figures, drawn by matplotlib at the width of a paper's text."""

import io
import textwrap
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lever_grpo.sweeps.comparison.arms import Arm
from lever_grpo.sweeps.comparison.curves import TRAINING_CURVES, VALIDATION, band
from lever_grpo.sweeps.comparison.records import curve_title
from lever_grpo.sweeps.comparison.table import Comparison

_WIDTH = 7.0  # inches
# Okabe and Ito's colours, which stay apart under every common colour blindness. Each has its own
# dashes too, for print in grey. The first is the baseline's.
_LINES = (
    ("#000000", "solid"),
    ("#0072B2", (0, (5, 1))),
    ("#E69F00", (0, (3, 1, 1, 1))),
    ("#009E73", (0, (2, 1))),
    ("#CC79A7", (0, (7, 1, 1, 1, 1, 1))),
)
_ANSWER_COLOURS = {"better": "#0072B2", "worse": "#D55E00", "the same": "#009E73"}
_GREY = "#666666"
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "text.parse_math": False,  # an arm's name may hold dollar signs
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "lever-grpo",  # so that the same figure gives the same file
}


def render_figures(comparison: Comparison) -> dict[str, dict[str, bytes]]:
    """Return each figure that there is data for, by its name and then by "svg" or "pdf"."""
    drawings: dict[str, Callable[[Comparison], Figure | None]] = {
        "differences": _differences,
        "validation": _validation,
        "training": _training,
    }
    with matplotlib.rc_context(_STYLE):
        figures = {name: draw(comparison) for name, draw in drawings.items()}
        return {name: _files(figure) for name, figure in figures.items() if figure}


def _files(figure: Figure) -> dict[str, bytes]:
    files = {}
    for suffix, date_key in (("svg", "Date"), ("pdf", "CreationDate")):
        figure.savefig(buffer := io.BytesIO(), format=suffix, metadata={date_key: None})
        figure.set_layout_engine("none")  # it is laid out now, which is most of the work
        files[suffix] = buffer.getvalue()
    return files


def _differences(comparison: Comparison) -> Figure:
    """Draw each seed's score, and beside that each arm's difference from the baseline."""
    labels = [_label(arm) for arm in comparison.arms]
    lines = max(label.count("\n") + 1 for label in labels)
    height = 1.1 + len(labels) * (0.12 + 0.11 * lines)
    figure = Figure((_WIDTH, height), layout="constrained")
    panels = figure.subplots(1, min(len(labels), 2), sharey=True, squeeze=False)[0]
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.4, -0.6)
    handles = _draw_seeds(panels[0], comparison)
    if len(labels) > 1:
        _draw_intervals(panels[1], comparison)
    if handles:
        _add_legend(figure, handles, [str(handle.get_label()) for handle in handles])
    return figure


def _draw_seeds(panel: Axes, comparison: Comparison) -> list[Line2D]:
    """Draw a dot for each seed, and return the legend's entries."""
    scores, handles = comparison.scores, {}
    for y, row in enumerate(comparison.rows):
        offsets = np.linspace(-0.25, 0.25, len(row.seed_means) + 2)[1:-1]
        for offset, (seed, score) in zip(offsets, row.seed_means.items(), strict=True):
            style: dict[str, Any] = {"marker": "o", "color": _GREY, "alpha": 0.6, "ms": 3}
            if seed in row.arm.troubles:
                style = {"marker": "x", "color": _ANSWER_COLOURS["worse"], "ms": 5}
            label = row.arm.troubles.get(seed, "a seed")
            [handles[label]] = panel.plot(score, y + offset, ls="", mew=1, label=label, **style)
        if row.mean:
            panel.plot(row.mean.mean, y, "k|", ms=11, mew=1.4)
    # The task's baselines may lie far below the arms, and would squeeze the seeds together.
    (low, high), far = panel.get_xlim(), []
    for (name, level), (colour, dashes) in zip(
        comparison.reference_levels.items(), cycle(_LINES[1:])
    ):
        label = f"{name} {scores.format(level)}"
        if low - 2 * (high - low) < level < high + 2 * (high - low):
            handles[name] = panel.axvline(level, color=colour, ls=dashes, lw=0.9, label=label)
        else:
            far.append(label)
    if far:
        handles["far"] = Line2D([], [], ls="", label=f"off the axis: {', '.join(far)}")
    panel.set_xlabel(scores.metric)
    return [*handles.values()]


def _draw_intervals(panel: Axes, comparison: Comparison) -> None:
    """Draw each difference's two intervals over the margin, with the answer at the side."""
    margin = comparison.design.margin
    panel.axvspan(-margin, margin, color="#EEEEEE", lw=0)
    panel.axvline(0, color=_GREY, lw=0.6)
    for y, row in enumerate(comparison.rows):
        colour = _ANSWER_COLOURS.get(row.answer, _GREY)
        if row.difference:
            wide, narrow = row.difference.interval, row.difference.equivalence_interval
            panel.hlines(y, wide.low, wide.high, color=colour, lw=1)
            panel.hlines(y, narrow.low, narrow.high, color=colour, lw=3)
            panel.plot(wide.mean, y, "o", color=colour, mfc="white", ms=4)
        stopped = f", {row.arm.lost_counts}" * bool(row.arm.lost)
        beside = panel.get_yaxis_transform()
        panel.text(1.02, y, row.answer + stopped, transform=beside, va="center", color=colour)
    # One very wide interval would squeeze all the others, so it may run off the axis.
    found = [row.difference.interval for row in comparison.rows if row.difference]
    ends = [0, *(x.mean for x in found)]
    reach = max(3 * margin, 1.5 * float(np.median([x.high - x.mean for x in found] or 0)))
    low, high = panel.get_xlim()
    panel.set_xlim(max(low, min(ends) - reach), min(high, max(ends) + reach))
    panel.tick_params(left=False)
    panel.spines["left"].set_visible(False)
    panel.set_xlabel(f"difference (the margin, \N{PLUS-MINUS SIGN}{margin:g}, is shaded)")


def _validation(comparison: Comparison) -> Figure | None:
    return _curve_grid(comparison, [(VALIDATION, "steps"), (VALIDATION, "seconds")], height=2.3)


def _training(comparison: Comparison) -> Figure | None:
    return _curve_grid(comparison, [(name, "steps") for name in TRAINING_CURVES], height=1.8)


def _curve_grid(
    comparison: Comparison, columns: Sequence[tuple[str, str]], height: float
) -> Figure | None:
    """Draw a column for each curve and x-axis, and a row for each few arms with the baseline."""
    runs = [curves for by_seed in comparison.curves.values() for curves in by_seed.values()]
    columns = [(name, x) for name, x in columns if any(name in curves for curves in runs)]
    if not columns:
        return None
    (baseline, *others), per_row = comparison.arms, len(_LINES) - 1
    rows = [[baseline, *others[i : i + per_row]] for i in range(0, len(others) or 1, per_row)]
    figure = Figure((_WIDTH, height * len(rows)), layout="constrained")
    first_row: Sequence[Axes] = []
    for arms, part in zip(rows, figure.subfigures(len(rows), squeeze=False).flat, strict=True):
        panels = part.subplots(1, len(columns), squeeze=False)[0]
        for panel, (name, x) in zip(panels, columns, strict=True):
            _draw_curves(panel, comparison, arms, name, x)
        for panel, above in zip(panels, first_row, strict=False):
            panel.sharey(above)
            panel.autoscale(axis="y")
        first_row = first_row or [*panels]
        handles = [Line2D([], [], color=colour, ls=dashes) for colour, dashes in _LINES]
        _add_legend(part, handles[: len(arms)], [_label(arm) for arm in arms])
    return figure


def _add_legend(figure: Figure | SubFigure, handles: list[Line2D], labels: list[str]) -> None:
    """Put a legend above the figure, in as many columns as its width has room for."""
    for columns in range(len(labels), 0, -1):
        legend = figure.legend(handles, labels, loc="outside upper center", ncols=columns)
        if columns == 1 or legend.get_window_extent().width < 0.97 * _WIDTH * figure.dpi:
            return
        legend.remove()


def _draw_curves(panel: Axes, comparison: Comparison, arms: list[Arm], name: str, x: str) -> None:
    """Draw each arm's mean within the range of its seeds. A run in trouble is a dotted line too."""
    for arm, (colour, dashes) in zip(arms, _LINES, strict=False):
        if mean := band(comparison.finished_curves(arm, name).values()):
            panel.fill_between(
                getattr(mean, x), mean.low, mean.high, color=colour, alpha=0.13, lw=0
            )
            panel.plot(getattr(mean, x), mean.values, color=colour, ls=dashes)
        for seed in arm.troubles:
            curves = comparison.curves[arm.name][seed]
            if alone := band([curves[name]] if name in curves else []):
                points = getattr(alone, x), alone.values
                panel.plot(*points, ":x", color=colour, lw=0.8, ms=4, markevery=[-1])
    panel.set(title=curve_title(comparison, name), xlabel=f"GRPO {x}")
    panel.xaxis.set_major_locator(MaxNLocator("auto", integer=x == "steps", steps=[1, 2, 5, 10]))


def _label(arm: Arm) -> str:
    return textwrap.fill(arm.name, 28, max_lines=3, placeholder="\N{HORIZONTAL ELLIPSIS}")
