"""Running a sweep: each distinct job once, and then more seeds of the arms that are unresolved."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from omegaconf import OmegaConf

from lever_grpo.commands.multirun import SweepDirCallback
from lever_grpo.commands.sweep_checks import check_comparable, without_identical
from lever_grpo.commands.sweep_plan import PlannedJob, SweepPlanner
from lever_grpo.config.schema import Sweep
from lever_grpo.data.files import write_text
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.result_settings import result_settings
from lever_grpo.runs.settings_file import config_to_dict
from lever_grpo.runtime import console, secrets
from lever_grpo.sweeps.comparison.design import looks
from lever_grpo.sweeps.comparison.names import arm_names, arm_settings
from lever_grpo.sweeps.comparison.runs import Run
from lever_grpo.sweeps.comparison.table import Comparison
from lever_grpo.sweeps.record import SweepRecord


def run_sweep(
    grid: Sequence[list[str]], planner: SweepPlanner, launcher: Launcher, batch_size: int | None
) -> list[list[JobReturn]]:
    """Check and run the jobs that `grid` has the overrides of. Raise the first job's error last.

    A sweep that is run again makes the same choices from the same results, and its jobs that have
    ended do nothing. So it needs no state of its own to resume.
    """
    SweepDirCallback.is_refused = True  # until every check has passed
    jobs, identical_arms = without_identical(planner.compose(grid))
    check_comparable(jobs)
    planner.folder.mkdir(parents=True, exist_ok=True)
    with RunFolder(planner.folder).locked():
        returns = _run_jobs(jobs, identical_arms, planner, launcher, batch_size)
    for result in (result for batch in returns for result in batch):
        _ = result.return_value  # which raises the job's error
    return returns


def _run_jobs(
    jobs: list[PlannedJob],
    identical_arms: list[str],
    planner: SweepPlanner,
    launcher: Launcher,
    batch_size: int | None,
) -> list[list[JobReturn]]:
    """Run the jobs, and then more seeds for as long as an arm is unresolved."""
    settings, returns = jobs[0].config.sweep, list[list[JobReturn]]()
    seeds = list(dict.fromkeys(job.config.seed for job in jobs))
    sizes = [n for n in looks(settings.max_seeds) if n >= len(seeds)] if settings.max_seeds else []
    if sizes:
        jobs += _more_seeds(planner, jobs, seeds, sizes[0])
    jobs = planner.place(jobs)
    SweepDirCallback.is_refused = False
    for sentence in identical_arms:
        console.warn(sentence)
    write_text(planner.folder / "multirun.yaml", secrets.hidden(OmegaConf.to_yaml(planner.config)))

    def launch(new_jobs: list[PlannedJob]) -> None:
        arms = arm_names([arm_settings(config_to_dict(job.config)) for job in jobs])
        planned = {x.subdir: (arm, x.config.seed) for x, arm in zip(jobs, arms, strict=True)}
        SweepRecord(planner.folder, settings, identical_arms, planned).write()
        lines = [[*job.overrides, f"hydra.sweep.subdir='{job.subdir}'"] for job in new_jobs]
        for first in range(0, len(lines), step := batch_size or len(lines)):
            batch = lines[first : first + step]
            returns.append([*launcher.launch(batch, initial_job_idx=sum(map(len, returns)))])

    launch(jobs)
    for size in sizes[1:]:
        if not (unresolved := _unresolved(planner, jobs, settings, size)):
            break
        new_jobs = planner.place(_more_seeds(planner, unresolved, seeds, size))
        jobs += new_jobs
        launch(new_jobs)
    return returns


def _unresolved(
    planner: SweepPlanner, jobs: Sequence[PlannedJob], settings: Sweep, next_size: int
) -> list[PlannedJob]:
    """Return the jobs of the arms that more seeds could resolve and of the baseline, or none."""
    runs = {Run(planner.folder / job.subdir): job for job in jobs}
    try:
        comparison = Comparison([*runs], settings)
    except UserError:  # which the sweep's last comparison reports
        return []
    arms = [x.arm for x in comparison.rows if x.answer == "unresolved" and not x.has_lost_runs]
    names = ", ".join(arm.name for arm in arms)
    going_on = "These and the baseline"
    if comparison.is_factorial and not any(arm.lost for arm in comparison.arms):
        factors = (effect.factor for effect in comparison.effects if effect.answer == "unresolved")
        names = ", ".join(dict.fromkeys(factors))
        arms, going_on = comparison.arms, "All arms"  # since each effect rests on them all
    if not names:
        return []
    console.say(f"Unresolved so far: {names}. {going_on} go on to {next_size} seeds.")
    paths = {run.path for arm in (comparison.arms[0], *arms) for run in arm.runs.values()}
    wanted = {_arm_of(job) for run, job in runs.items() if run.path in paths}
    return [job for job in jobs if _arm_of(job) in wanted]


def _more_seeds(
    planner: SweepPlanner, jobs: Sequence[PlannedJob], first_seeds: list[int], size: int
) -> list[PlannedJob]:
    """Return the further jobs that bring the arms of `jobs` to `size` seeds each."""
    seeds = [*first_seeds, *islice(count(max(first_seeds) + 1), size - len(first_seeds))]
    arms: dict[str, dict[int, PlannedJob]] = defaultdict(dict)
    for job in jobs:
        arms[_arm_of(job)][job.config.seed] = job
    grid = [
        next(iter(by_seed.values())).with_seed(seed)
        for seed in seeds
        for by_seed in arms.values()
        if seed not in by_seed
    ]
    return planner.compose(grid)


def _arm_of(job: PlannedJob) -> str:
    """Return a key that is equal for jobs that differ only in their seed."""
    return repr(result_settings(config_to_dict(job.config), without=["seed"]))
