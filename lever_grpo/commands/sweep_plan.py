"""A sweep's jobs before they run: their configs and folders, and what would make one fail."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from operator import eq
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict

from lever_grpo.commands.earlier_work import has_earlier_work
from lever_grpo.commands.errors import USER_ERRORS, explain
from lever_grpo.commands.multirun import JobNamer, key_of, make_job
from lever_grpo.commands.resume import training_config
from lever_grpo.config.paths import own_functions
from lever_grpo.config.schema import Config
from lever_grpo.config.source_code import check_defined
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.inputs import input_hashes
from lever_grpo.runs.migration.records import stored_inputs
from lever_grpo.runs.result_settings import content_settings, result_settings
from lever_grpo.runs.settings_file import config_to_dict


@dataclass(frozen=True)
class PlannedJob:
    """One job of a sweep, whose settings have been checked."""

    overrides: list[str]
    config: Config
    subdir: str  # of the sweep's folder

    def with_seed(self, seed: int) -> list[str]:
        """Return the overrides of the same arm at another seed."""
        replaced = [f"seed={seed}" if key_of(x) == "seed" else x for x in self.overrides]
        return replaced if f"seed={seed}" in replaced else [*replaced, f"seed={seed}"]


class SweepPlanner:
    """Composes a sweep's jobs, and gives each the folder that holds its earlier work, if any."""

    def __init__(self, loader: ConfigLoader, config: DictConfig) -> None:
        self.loader, self.config, self.namer = loader, config, JobNamer.from_argv()
        self.folder = Path(config.hydra.sweep.dir).absolute()
        self._numbers, self._taken = count(), set[str]()
        records = sorted(self.folder.glob("*/config.yaml"), key=lambda x: (len(str(x)), x))
        runs = {path.parent.name: RunFolder(path.parent) for path in records}
        self._earlier = {name: _descriptions(run) for name, run in runs.items()}

    def compose(self, grid: Sequence[list[str]]) -> list[PlannedJob]:
        """Return the job of each list of overrides, or raise `UserError` with all their faults."""
        jobs, faults = [], dict[str, list[str]]()
        for overrides in grid:
            try:
                jobs.append(self._compose(overrides))
            except USER_ERRORS as error:
                faults.setdefault(explain(error), []).append(self.namer.name(overrides))
        lines = [
            fault if len(names) == len(grid) else f"{fault} ({_some_of(names)})"
            for fault, names in faults.items()
        ]
        if lines:
            raise UserError("\n".join([*lines, "No job has been started."]))
        return jobs

    def place(self, jobs: Sequence[PlannedJob]) -> list[PlannedJob]:
        """Settle the jobs' folders, and refuse one that holds results from other settings.

        Hydra numbers jobs by their place in the grid, which moves when a seed is added. So a job
        first looks for the folder with its settings.
        """
        found = [self._take_earlier(job) for job in jobs]
        is_same_sweep = bool(self._taken & self._earlier.keys())
        placed = []
        for job, subdir in zip(jobs, found, strict=True):
            name = subdir or job.subdir
            if not subdir and name.isdigit():
                in_use = self._taken | (self._earlier.keys() if is_same_sweep else set())
                name = next(str(n) for n in count(int(name)) if str(n) not in in_use)
            self._taken.add(name)
            has_earlier_work(RunFolder(self.folder / name), job.config)
            placed.append(replace(job, subdir=name))
        return placed

    def _take_earlier(self, job: PlannedJob) -> str | None:
        values = config_to_dict(job.config)
        wanted = result_settings(values), content_settings(values, input_hashes(values))
        free = (name for name in self._earlier if name not in self._taken)
        names = [name for name in free if any(map(eq, self._earlier[name], wanted))]
        if not names:
            return None
        self._taken.add(name := job.subdir if job.subdir in names else names[0])
        return name

    def _compose(self, overrides: list[str]) -> PlannedJob:
        """Compose and validate a job's config as the job itself will."""
        composed = self.loader.load_sweep_config(self.config, overrides)
        with open_dict(composed):
            composed.hydra.job.num = composed.hydra.job.id = next(self._numbers)
            composed.hydra.runtime.output_dir = str(self.folder)
        previous = HydraConfig.instance().cfg
        try:
            HydraConfig.instance().set_config(composed)
            subdir = str(composed.hydra.sweep.subdir)
            settings = copy.deepcopy(composed)
            with open_dict(settings):
                del settings["hydra"]
            job = make_job(settings, self.namer)
        finally:
            HydraConfig.instance().cfg = previous
        # Without its place in the sweep, it does not count its ranks, which have yet to start.
        config = training_config(replace(job, source=replace(job.source, sweep_job=None)))
        for path, name in own_functions(config_to_dict(config)):
            check_defined(path, name)
        return PlannedJob(overrides, config, subdir)


def _descriptions(run: RunFolder) -> tuple[object, object]:
    """Return a run's settings with the names of its inputs, and with their content."""
    settings = run.settings()
    return result_settings(settings), content_settings(settings, stored_inputs(run.record()))


def _some_of(names: Sequence[str]) -> str:
    return f"{len(names)} jobs, such as {names[0]}" if len(names) > 1 else f"the job {names[0]}"
