"""The comparison of runs, by the `compare` command and at the end of a multirun."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lever_grpo.config.schema import Wandb
from lever_grpo.core.seeds import digest
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import SweepJob
from lever_grpo.runtime import console
from lever_grpo.sweeps.comparison import output, records, statements
from lever_grpo.sweeps.comparison.arms import find_runs, finished_runs
from lever_grpo.sweeps.comparison.curves import TRAINING_CURVES, VALIDATION, band
from lever_grpo.sweeps.comparison.table import Comparison
from lever_grpo.sweeps.record import SweepRecord


def compare(
    folders: Sequence[str | Path], out: Path, set_name: str | None = None, **settings: Any
) -> Comparison:
    """Compare the runs in `folders`, print the table, and write its files into `out`.

    `settings` replace those of the section `sweep` that the first run's sweep was given.
    """
    runs = find_runs(folders)
    by_folder = {run.path.parent: run for run in reversed(finished_runs(runs))}
    record, *others = map(SweepRecord.of, reversed(by_folder.values()))
    named = [Path(folder).expanduser().resolve() for folder in folders]
    sweeps = [x for x in (record, *others) if any(map(x.folder.is_relative_to, named))]
    comparison = Comparison(runs, record.settings.model_copy(update=settings), set_name, sweeps)
    output.show(comparison, record.identical_arms)
    console.say(f"The page is {output.write(comparison, record.identical_arms, out)}")
    return comparison


def compare_sweep(sweep: Path) -> None:
    """Compare a multirun's jobs, and log that to W&B if they logged there.

    It only warns if they can't be compared, since the jobs' own results stand.
    """
    try:
        comparison = compare([sweep], sweep)
    except UserError as error:
        console.warn(f"There is no comparison. {error}")
        return
    if comparison.runs[0].config["logger"]["kind"] == "wandb":
        _log_to_wandb(comparison, sweep)


def _log_to_wandb(comparison: Comparison, sweep: Path) -> None:
    """Log the tables and the arms' mean curves as one more run of the sweep."""
    from lever_grpo.runs.tracking import Lines, Tracker

    settings = comparison.runs[0].config
    run_id = digest([run.record()["id"] for run in comparison.runs])[:12]
    logger = Wandb(**settings["logger"] | {"name": None})
    config = {
        "sweep": {"name": settings["sweep"]["name"]},
        "verdict": statements.verdict(comparison),
    }
    charts: dict[tuple[str, str], Lines] = {}
    for name in (VALIDATION, *TRAINING_CURVES):
        for arm in comparison.arms:
            if mean := band(comparison.finished_curves(arm, name).values()):
                for x in ("steps", "seconds") if name == VALIDATION else ("steps",):
                    lines = charts.setdefault((records.curve_title(comparison, name), x), {})
                    lines[arm.name] = getattr(mean, x).tolist(), mean.values.tolist()
    tables = {
        "comparison": records.arm_records(comparison),
        "seeds": records.seed_records(comparison),
    }
    job = SweepJob(sweep, "comparison", 0)
    tracker = Tracker(logger, config, sweep, run_id, job, job_type="comparison")
    tracker.finish_with(tables, charts)
