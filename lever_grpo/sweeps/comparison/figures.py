"""A comparison's figures, drawn by matplotlib at the width of a paper's text."""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle, product
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from lever_grpo.sweeps.comparison.curves import TRAINING_CURVES, VALIDATION, band
from lever_grpo.sweeps.comparison.names import factor_keys, typed_key
from lever_grpo.sweeps.comparison.records import curve_title
from lever_grpo.sweeps.comparison.table import Comparison

Styles = dict[str, dict[str, Any]]  # matplotlib's keywords, by arm
_WIDTH = 7.0  # inches
# Okabe and Ito's colours, which stay apart under every common colour blindness. Each has its own
# marker too, for print in grey. The first is the baseline's.
_LINES = (
    *(("#000000", "o"), ("#0072B2", "s"), ("#E69F00", "^"), ("#009E73", "D")),
    *(("#CC79A7", "v"), ("#56B4E9", "P"), ("#D55E00", "*"), ("#999933", ">")),
)
_ANSWER_COLOURS = {"better": "#0072B2", "worse": "#D55E00", "the same": "#009E73"}
_GREY, _PALE = "#666666", "#CCCCCC"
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
    with matplotlib.rc_context(_STYLE):
        figures = {name: draw(comparison) for name, draw in DRAWINGS.items()}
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
    labels = [_label(arm.name) for arm in comparison.arms]
    lines = max(label.count("\n") + 1 for label in labels)
    height = 0.9 + len(labels) * (0.12 + 0.11 * lines)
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
    scores, dots = comparison.scores, defaultdict(list)
    for y, row in enumerate(comparison.rows):
        offsets = np.linspace(-0.25, 0.25, len(row.seed_means) + 2)[1:-1]
        for offset, (seed, score) in zip(offsets, row.seed_means.items(), strict=True):
            dots[row.arm.troubles.get(seed, "a seed")].append((score, y + offset))
    handles = {}
    for label, points in dots.items():
        style: dict[str, Any] = {"marker": "x", "color": _ANSWER_COLOURS["worse"], "ms": 5}
        if label == "a seed":
            style = {"marker": "o", "color": _GREY, "alpha": 0.6, "ms": 3}
        [handles[label]] = panel.plot(*np.array(points).T, ls="", mew=1, label=label, **style)
    means = [(row.mean.mean, y) for y, row in enumerate(comparison.rows) if row.mean]
    panel.plot(*np.array(means).T, "k|", ms=11, mew=1.4)
    # The task's baselines may lie far below the arms, and would squeeze the seeds together.
    (low, high), far = panel.get_xlim(), []
    for (name, level), (colour, _) in zip(comparison.reference_levels.items(), cycle(_LINES[1:])):
        label = f"{name} {scores.format(level)}"
        if low - 2 * (high - low) < level < high + 2 * (high - low):
            handles[name] = panel.axvline(level, color=colour, ls="--", lw=0.9, label=label)
        else:
            far.append(label)
    if far:
        handles["far"] = Line2D([], [], ls="", label=f"off the axis: {', '.join(far)}")
    panel.set_xlabel(scores.title)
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
    cost = comparison.options.at if comparison.options.at == "samples" else "tokens"
    return _curves(comparison, [(VALIDATION, x) for x in ("steps", cost, "seconds")], height=2.1)


def _training(comparison: Comparison) -> Figure | None:
    x = comparison.options.at or "steps"
    return _curves(comparison, [(name, x) for name in TRAINING_CURVES], height=1.5)


def _curves(
    comparison: Comparison, columns: Sequence[tuple[str, str]], height: float
) -> Figure | None:
    """Draw a panel for each curve and x-axis."""
    runs = [curves for by_seed in comparison.curves.values() for curves in by_seed.values()]
    columns = [(name, x) for name, x in columns if any(name in curves for curves in runs)]
    if not columns:
        return None
    styles = _styles(comparison)
    figure = Figure((_WIDTH, height), layout="constrained")
    panels = figure.subplots(1, len(columns), squeeze=False)[0]
    for panel, (name, x) in zip(panels, columns, strict=True):
        _draw_curves(panel, comparison, styles, name, x)
    _add_arms_legend(figure, comparison, styles)
    return figure


def _styles(comparison: Comparison) -> Styles:
    """Return the style of each arm that has its own: the baseline, the best ones and the worst."""
    base, *others = comparison.rows
    if len(others) >= len(_LINES):
        sign = comparison.scores.sign
        others.sort(key=lambda row: -sign * row.mean.mean if row.mean else math.inf)
        del others[len(_LINES) - 2 : -1]
    pairs = zip((base, *others), _LINES, strict=False)
    return {row.arm.name: {"color": c, "marker": marker, "ms": 3.5} for row, (c, marker) in pairs}


def _add_arms_legend(figure: Figure, comparison: Comparison, styles: Styles) -> None:
    handles, labels = [Line2D([], [], **style) for style in styles.values()], [*map(_label, styles)]
    if rest := len(comparison.arms) - len(styles):
        handles.append(Line2D([], [], color=_PALE))
        labels.append(f"{rest} other arms")
    _add_legend(figure, handles, labels)


def _trade_off(comparison: Comparison) -> Figure | None:
    """Draw each arm's mean of two metrics, with a small dot for each seed."""
    if (second := comparison.second_scores) is None:
        return None
    figure, styles = Figure((_WIDTH, 3.6), layout="constrained"), _styles(comparison)
    panel, first = figure.subplots(), comparison.scores
    for arm in filter(lambda arm: arm.runs, comparison.arms):
        style = styles.get(arm.name, {"color": _PALE, "marker": "o"})
        points = np.array([(second.of(x).mean(), first.of(x).mean()) for x in arm.runs.values()])
        panel.plot(*points.T, ls="", alpha=0.4, **style)
        panel.plot(*points.mean(0), **style)[0].set_markersize(8)
    panel.set(xlabel=second.title, ylabel=first.title)
    _add_arms_legend(figure, comparison, styles)
    return figure


def _heat_map(comparison: Comparison) -> Figure | None:
    """Draw the mean score at each pair of levels of the two factors that change it most.

    Under tuning they are the validation scores, of all the values that were tried.
    """
    tuning = comparison.tuning
    arms = [arm for arm in (comparison.all_arms if tuning else comparison.arms) if arm.runs]
    scores = tuning.val if tuning else comparison.scores
    means = np.array([np.mean([scores.of(run) for run in arm.runs.values()]) for arm in arms])
    keys = factor_keys([arm.settings for arm in arms])
    levels = {key: np.array([str(arm.settings.get(key)) for arm in arms]) for key in keys}
    if len(keys) < 2 or not (tuning or comparison.grid):
        return None

    def spread(key: str) -> float:
        return float(np.ptp([means[levels[key] == x].mean() for x in set(levels[key])]))

    across, down = sorted(keys, key=spread, reverse=True)[:2]
    xs, ys = (list(dict.fromkeys(levels[key])) for key in (across, down))
    figure = Figure((_WIDTH, 0.9 + 0.35 * len(ys)), layout="constrained")
    panel, cells = figure.subplots(), np.full((len(ys), len(xs)), np.nan)
    for (row, y), (column, x) in product(enumerate(ys), enumerate(xs)):
        if (inside := (levels[down] == y) & (levels[across] == x)).any():
            cells[row, column] = mean = means[inside].mean()
            panel.text(column, row, scores.format(mean), ha="center", va="center")
    # The colours span several margins at least, so that noise does not look like a pattern.
    merits = scores.sign * cells
    low = np.nanmin(merits)
    reach = max(np.nanmax(merits) - low, 4 * comparison.design.margin)
    panel.imshow(merits, cmap="Blues", vmin=low, vmax=low + 1.7 * reach, aspect="auto")
    panel.set_xticks(range(len(xs)), map(_label, xs))
    panel.set_yticks(range(len(ys)), map(_label, ys))
    title = f"{'validation ' * bool(tuning)}{scores.title}"
    panel.set(xlabel=typed_key(across), ylabel=typed_key(down), title=title)
    return figure


def _add_legend(figure: Figure, handles: list[Line2D], labels: list[str]) -> None:
    """Add room for a legend above the figure, in as many columns as its width has room for."""
    for columns in range(min(len(labels), 5), 0, -1):
        legend = figure.legend(handles, labels, loc="outside upper center", ncols=columns)
        extent = legend.get_window_extent()
        if columns == 1 or extent.width < 0.97 * _WIDTH * figure.dpi:
            figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)
            return
        legend.remove()


def _draw_curves(panel: Axes, comparison: Comparison, styles: Styles, name: str, x: str) -> None:
    """Draw each arm's mean within the range of its seeds. A run in trouble is a dotted line too."""
    for place, arm in enumerate(comparison.arms):
        style = styles.get(arm.name, {"color": _PALE, "lw": 0.6, "zorder": 1})
        if mean := band(comparison.finished_curves(arm, name).values()):
            spent = getattr(mean, x)
            every = max(len(spent) // 3, 1)
            panel.plot(spent, mean.values, markevery=(place % every, every), **style)
            if arm.name in styles:
                panel.fill_between(
                    spent, mean.low, mean.high, color=style["color"], alpha=0.1, lw=0
                )
        for seed in arm.troubles:
            curves = comparison.curves[arm.name][seed]
            if alone := band([curves[name]] if name in curves else []):
                points = getattr(alone, x), alone.values
                panel.plot(*points, ":x", color=style["color"], lw=0.8, ms=4, markevery=[-1])
    if x == comparison.scores.at:
        panel.axvline(comparison.scores.budget or 0, color=_GREY, lw=0.6)
    panel.set(title=curve_title(comparison, name), xlabel=f"GRPO {x}")
    panel.xaxis.set_major_locator(MaxNLocator(3, integer=x != "seconds", steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def _label(name: str) -> str:
    """Wrap a name for an axis or a legend. One that is too long loses its middle."""
    lines = textwrap.wrap(name, 32)
    return "\n".join(
        lines if len(lines) <= 4 else [*lines[:2], "\N{HORIZONTAL ELLIPSIS}", lines[-1]]
    )


DRAWINGS: dict[str, Callable[[Comparison], Figure | None]] = {
    "differences": _differences,
    "factors": _heat_map,
    "trade_off": _trade_off,
    "validation": _validation,
    "training": _training,
}
