"""The comparison of runs, by the `compare` command and at the end of a multirun."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lever_grpo.config.schema import Wandb
from lever_grpo.data.files import write_text
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import SweepJob
from lever_grpo.runtime import console
from lever_grpo.sweeps.comparison import output, records
from lever_grpo.sweeps.comparison.curves import AXES, TRAINING_CURVES, VALIDATION, band
from lever_grpo.sweeps.comparison.options import Options
from lever_grpo.sweeps.comparison.runs import find_runs, finished_runs
from lever_grpo.sweeps.comparison.table import Comparison
from lever_grpo.sweeps.comparison.verdict import verdict
from lever_grpo.sweeps.record import SweepRecord


def compare(
    folders: Sequence[str | Path], out: Path, options: Options, **settings: Any
) -> Comparison:
    """Compare the runs in `folders`, print the table, and write its files into `out`.

    `settings` replace those of the section `sweep` that the first run's sweep was given.
    """
    runs = find_runs(folders)
    by_folder = {run.path.parent: run for run in reversed(finished_runs(runs))}
    record, *others = (SweepRecord.of(x, x.config["sweep"]) for x in reversed(by_folder.values()))
    named = [Path(folder).expanduser().resolve() for folder in folders]
    sweeps = [x for x in (record, *others) if any(map(x.folder.is_relative_to, named))]
    comparison = Comparison(runs, record.settings.model_copy(update=settings), options, sweeps)
    output.show(comparison, record.identical_arms)
    console.say(f"The page is {output.write(comparison, record.identical_arms, out)}")
    return comparison


def compare_sweep(sweep: Path) -> None:
    """Compare a multirun's jobs, and log that to W&B if they logged there.

    It only warns if they can't be compared, since the jobs' own results stand.
    """
    try:
        comparison = compare([sweep], sweep, Options())
    except UserError as error:
        console.warn(f"There is no comparison. {error}")
        return
    if comparison.runs[0].config["logger"]["kind"] == "wandb":
        _log_to_wandb(comparison, sweep)


def _log_to_wandb(comparison: Comparison, sweep: Path) -> None:
    """Log the tables and the arms' mean curves as the sweep's run named comparison."""
    from lever_grpo.runs.tracking import Lines, Tracker

    settings = comparison.runs[0].config
    id_file = sweep / "wandb" / "comparison.id"  # so that a sweep that goes on keeps one run
    if not id_file.exists():
        write_text(id_file, uuid.uuid4().hex[:12])
    run_id = id_file.read_text()
    logger = Wandb(**settings["logger"] | {"name": None})
    config = {
        "sweep": {"name": settings["sweep"]["name"]},
        "verdict": verdict(comparison),
    }
    charts: dict[tuple[str, str], Lines] = {}
    for name in (VALIDATION, *TRAINING_CURVES):
        for arm in comparison.arms:
            if mean := band(comparison.finished_curves(arm, name).values()):
                for x in AXES if name == VALIDATION else ("steps",):
                    lines = charts.setdefault((records.curve_title(comparison, name), x), {})
                    lines[arm.name] = getattr(mean, x).tolist(), mean.values.tolist()
    tables = {
        "comparison": records.arm_records(comparison),
        "seeds": records.seed_records(comparison),
    }
    tables |= {"effects": records.effect_records(comparison)} if comparison.effects else {}
    job = SweepJob(sweep, "comparison", 0)
    tracker = Tracker(logger, config, sweep, run_id, job, job_type="comparison")
    tracker.finish_with(tables, charts)
