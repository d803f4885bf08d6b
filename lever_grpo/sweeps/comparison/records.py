"""A comparison as rows of values: for each arm, for each run, and for each point of a curve."""

from dataclasses import astuple
from typing import Any

import numpy as np

from lever_grpo.core.estimates import Estimate, mean_if_any
from lever_grpo.runs.settings_file import FORMAT_VERSION
from lever_grpo.sweeps.comparison import statements
from lever_grpo.sweeps.comparison.arms import Arm
from lever_grpo.sweeps.comparison.curves import VALIDATION
from lever_grpo.sweeps.comparison.table import Comparison

EFFECT_COLUMNS = ("factor", "level", "difference", "low", "high", "answer")
Record = dict[str, Any]
Cells = list[dict[str, str]]  # for each arm, the text under each header


def arm_records(comparison: Comparison) -> list[Record]:
    """Return the unformatted results of each arm."""
    return [
        {
            "arm": row.arm.name,
            "seeds": len(row.arm.runs),
            "metric": comparison.scores.key,
            "split": "+".join(comparison.scores.splits),
            **{end: getattr(row.mean, end, None) for end in ("mean", "low", "high")},
            **_columns("difference", row.difference.interval if row.difference else None),
            "detectable": row.difference and row.difference.detectable,
            "reading": row.answer,
            **{
                name.lower().replace(" ", "_"): value
                for name, value in comparison.diagnostics(row.arm).items()
            },
            "findings": _finding_codes(row.arm),
            "margin": comparison.design.margin,
            "needs": statements.needs(row),
            "stopped": len(row.arm.lost),
            "curve_area": mean_if_any(comparison.areas[row.arm.name].values()),
            **_columns("curve_area_difference", comparison.area_differences.get(row.arm.name)),
            "tuned": row.arm.tuned,
            **comparison.spent(row.arm),
            "format_version": FORMAT_VERSION,
        }
        for row in comparison.rows
    ]


def effect_records(comparison: Comparison) -> list[Record]:
    """Return each level's effect against its factor's first, and then the clear interactions."""
    named = [(x.factor, x.level, x.difference, x.answer) for x in comparison.effects]
    named += [
        (
            f"{x.effect.factor}:{x.at.factor}",
            f"{x.effect.level}:{x.at.level}",
            x.difference,
            "interacts",
        )
        for x in comparison.interactions
    ]
    return [
        dict(zip(EFFECT_COLUMNS, (factor, level, *astuple(gap.interval), answer), strict=True))
        for factor, level, gap, answer in named
    ]


def effect_cells(comparison: Comparison) -> Cells:
    """Return the table of the effects, if there are several factors."""
    return [
        {
            "factor": effect.factor,
            "level": effect.level,
            "against": effect.reference,
            "difference": comparison.scores.format_estimate(effect.difference.interval, True),
            "reading": effect.answer,
        }
        for effect in (comparison.effects if comparison.is_factorial else ())
    ]


def seed_records(comparison: Comparison) -> list[Record]:
    """Return the final score of each run. One that was lost has none."""
    return [
        {
            "arm": row.arm.name,
            "seed": seed,
            "metric": comparison.scores.key,
            "value": row.seed_means.get(seed),
            "curve_area": comparison.areas[row.arm.name].get(seed),
            "trouble": row.arm.troubles.get(seed, ""),
            "folder": run.path.name,
        }
        for row in comparison.rows
        for seed, run in row.arm.ended.items()
    ]


def curve_records(comparison: Comparison) -> list[Record]:
    """Return every point of every run's curves."""
    return [
        {"arm": arm, "seed": seed, "curve": curve_title(comparison, name)}
        | {"step": int(step), "seconds": seconds, "value": value}
        | {"samples": samples, "tokens": tokens}
        for arm, by_seed in comparison.curves.items()
        for seed, by_name in by_seed.items()
        for name, curve in by_name.items()
        for step, samples, tokens, seconds, value in np.array([*vars(curve).values()]).T.tolist()
    ]


def curve_title(comparison: Comparison, name: str) -> str:
    """Return a curve's name, which for the validation curve gains that of its metric."""
    return f"{name} {comparison.scores.title}" if name == VALIDATION else name


def result_cells(comparison: Comparison) -> Cells:
    """Return the table of each arm's score, its difference from the baseline and its answer."""
    scores, cells = comparison.scores, []
    for row in comparison.rows:
        stopped = f" ({row.arm.lost_counts})" * bool(row.arm.lost)
        interval = row.difference and row.difference.interval
        cells.append(
            {
                "arm": row.arm.name,
                "tuned to": row.arm.tuned,
                "seeds": f"{len(row.arm.runs)}{stopped}",
                scores.title: scores.format_estimate(row.mean) if row.mean else "",
                "difference": scores.format_estimate(interval, signed=True) if interval else "",
                "reading": row.answer,
                "needs about": statements.needs(row),
            }
        )
    return _without_empty_columns(cells)


def training_cells(comparison: Comparison) -> Cells:
    """Return the table of how fast each arm learnt, and of what GRPO did in it."""
    scores, cells = comparison.scores, []
    for row in comparison.rows:
        area = mean_if_any(comparison.areas[row.arm.name].values())
        gap = comparison.area_differences.get(row.arm.name)
        diagnostics = comparison.diagnostics(row.arm)
        tokens = comparison.spent(row.arm)["tokens"]
        cells.append(
            {
                "arm": row.arm.name,
                "curve area": "" if area is None else scores.format(area),
                "its difference on these rows": scores.format_estimate(gap, signed=True)
                if gap
                else "",
                "tokens": f"{tokens:,.0f}" if tokens else "",
                **{name: "" if x is None else f"{x:.2g}" for name, x in diagnostics.items()},
                "findings": _finding_codes(row.arm),
            }
        )
    return _without_empty_columns(cells)


def _columns(name: str, estimate: Estimate | None) -> Record:
    ends = {name: "mean", f"{name}_low": "low", f"{name}_high": "high"}
    return {column: getattr(estimate, end, None) for column, end in ends.items()}


def _finding_codes(arm: Arm) -> str:
    """Return the codes of the doctor's findings in any of the arm's runs, joined by spaces."""
    return " ".join(sorted({code for run in arm.ended.values() for code in run.finding_codes}))


def _without_empty_columns(cells: Cells) -> Cells:
    headers = [header for header in cells[0] if any(row[header] for row in cells)]
    return [{header: row[header] for header in headers} for row in cells]
