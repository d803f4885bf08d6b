"""The state of runs and sweeps, and the time that they have left."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from lever_grpo.core.estimates import format_score, mean_if_any
from lever_grpo.data.tables.json_files import read_json
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder

_RECENT_STEPS = 20
_DEFAULT_FOLDERS = ("outputs", "multirun")
_STAGES = {"pretrain": "supervised", "grpo": "GRPO"}


class _Status(NamedTuple):
    state: str
    progress: str = ""
    seconds_left: float | None = None
    is_lower_bound: bool = False  # a later stage follows, whose speed is not known yet


def status_table(folders: Sequence[Path]) -> list[list[str]]:
    """Return a header, and a row for each run and sweep in these folders or the usual ones."""
    rows = []
    for path in _in_named(folders) if folders else _in_usual_places():
        status = _of_sweep(path) if _is_sweep(path) else _of_run(RunFolder(path))
        left = "" if status.seconds_left is None else timedelta(0, round(status.seconds_left))
        rows.append(
            [
                _label(path),
                status.state,
                status.progress,
                f"{'over ' * status.is_lower_bound}{left}",
            ]
        )
    if not rows:
        places = [*map(str, folders)] or ["this folder", *_DEFAULT_FOLDERS]
        raise UserError(f"There are no runs or sweeps in {' or '.join(places)}.")
    return [["folder", "state", "progress", "time left"], *rows]


def _label(folder: Path) -> str:
    """Return a folder's path, with the arm and seed of a job that Hydra has only numbered."""
    job = _planned_jobs(folder.parent).get(folder.name) if folder.name.isdigit() else None
    return f"{folder} ({job[0]}, seed {job[1]})" if job else str(folder)


def _planned_jobs(sweep: Path) -> dict[str, tuple[str, int]]:
    """Return the arm and seed of each job that a sweep has planned, by its folder's name."""
    record = sweep / "sweep.json"
    return read_json(record, "utf-8").get("jobs", {}) if record.exists() else {}


def _in_named(folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the runs and sweeps in or below these folders, and the jobs of any that is a sweep."""
    for folder in map(Path.expanduser, folders):
        yield from _found_in(folder)
        if _is_sweep(folder):
            yield from _jobs(folder)


def _in_usual_places() -> Iterator[Path]:
    """Yield the runs and sweeps directly in the working folder, or below its default folders."""
    for child in sorted(Path().iterdir()):
        if child.name in _DEFAULT_FOLDERS or _is_run_or_sweep(child):
            yield from _found_in(child)


def _found_in(folder: Path) -> Iterator[Path]:
    """Yield the runs and sweeps in or below a folder, without the sweeps' own jobs."""
    for name, children, _ in os.walk(folder):
        children[:] = sorted(child for child in children if not child.startswith("."))
        if _is_run_or_sweep(Path(name)):
            children.clear()
            yield Path(name)


def _is_run_or_sweep(folder: Path) -> bool:
    return _is_sweep(folder) or RunFolder(folder).is_ours()


def _is_sweep(folder: Path) -> bool:
    return (folder / "multirun.yaml").is_file()


def _jobs(sweep: Path) -> list[Path]:
    return [path for child in sorted(sweep.iterdir()) for path in _found_in(child)]


def _of_run(run: RunFolder) -> _Status:
    try:
        summary, steps = run.summary(), run.logged_steps()
    except UserError:
        return _Status("unreadable")
    if summary.get("status") == "finished":
        entry, scores = [*summary["eval"].items()][-1]
        name = "accuracy" if scores.get("accuracy") else "reward"
        return _Status(
            "finished", f"{entry}: test {name} {format_score(scores.get(name, 0), name)}"
        )
    state = "running" if run.is_in_use() else summary.get("status", "interrupted")
    if not run.progress.exists():
        return _Status(state)
    plan = read_json(run.progress, "utf-8")
    made = [step for step in steps if step["stage"] == plan["stage"]]
    done = made[-1]["stage_step"] if made else 0
    progress = f"{_STAGES[plan['stage']]} step {done} of {plan['steps']}"
    if not made or state in ("failed", "stopped"):
        return _Status(state, progress)
    left = (plan["steps"] - done) * fmean(step["time/step"] for step in made[-_RECENT_STEPS:])
    return _Status(state, progress, left, is_lower_bound=plan["stage"] == "pretrain")


def _of_sweep(folder: Path) -> _Status:
    """Count a sweep's jobs by state, and take those that are left to last as the others did."""
    runs = [*map(RunFolder, _jobs(folder))]
    states = [_of_run(run) for run in runs]
    counts = Counter(status.state for status in states)
    counts += Counter(waiting=len(_planned_jobs(folder)) - len(runs))
    progress = ", ".join(f"{count} {state}" for state, count in counts.items())
    is_running = counts["running"] or RunFolder(folder).is_in_use()
    if not (unfinished := sum(counts[x] for x in ("running", "waiting", "paused", "interrupted"))):
        return _Status("running" if is_running else "finished", f"jobs: {progress}")
    finished = (run for run, x in zip(runs, states, strict=True) if x.state == "finished")
    seconds = mean_if_any(_duration(run) for run in finished)
    known = [status.seconds_left for status in states if status.seconds_left is not None]
    left = seconds and (sum(known) + seconds * (unfinished - len(known))) / (counts["running"] or 1)
    return _Status("running" if is_running else "interrupted", f"jobs: {progress}", left)


def _duration(run: RunFolder) -> float:
    """Return the seconds from a finished run's record to its summary, or its steps' if more.

    The files of a copied or resumed run do not show how long it took.
    """
    began, ended = ((run.path / x).stat().st_mtime for x in ("config.yaml", "summary.json"))
    return max(ended - began, sum(step.get("time/step") or 0 for step in run.logged_steps()))
