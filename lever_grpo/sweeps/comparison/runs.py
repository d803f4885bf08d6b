"""Finding the folders of runs and of evaluations, and reading what a comparison needs of them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.migration.records import migrated, step_counts
from lever_grpo.runs.settings_file import stored_settings
from lever_grpo.sweeps.comparison.names import Settings, arm_settings

Axis = Literal["steps", "samples", "tokens", "seconds"]
_COSTS = {"samples": "count/samples", "tokens": "count/tokens", "seconds": "time/step"}
_TROUBLES = {"collapse": "collapsed", "reward_hacking": "gamed the reward"}


class Run(RunFolder):
    """A run's folder, with the files that a comparison needs read once and cached."""

    @cached_property
    def summary_data(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return self.summary()

    @cached_property
    def config(self) -> dict[str, Any]:
        """The run's settings, as nested dicts. An evaluation whose own are lost has none."""
        if not self.is_evaluation:
            return migrated((self.facts or self.record())["config"])
        if own := self.summary_data.get("settings"):
            return migrated(own)
        source = self.summary_data.get("run")  # an earlier release's evaluation names only that
        return (stored_settings(source) if source else None) or {}

    @cached_property
    def is_evaluation(self) -> bool:
        """Whether `evaluate` wrote the folder, which then has test scores and no training."""
        return not self.has_record() and bool(self.summary_data.get("eval"))

    @cached_property
    def flat_config(self) -> Settings:
        """The arm's name and the settings that decide the results, bar the seed, by dotted key."""
        stage = {"stage": self.entries[-1]} if self.is_evaluation else {}
        return arm_settings(self.config) | stage

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The run's record or the evaluation's summary, or nothing for a run that was refused."""
        return (
            self.record() if self.has_record() else self.summary_data if self.is_evaluation else {}
        )

    @property
    def identity(self) -> dict[str, str]:
        """The hashes of its held-out rows and of its graders. An earlier release's run has none."""
        return dict(self.facts.get("identity", {}))

    @property
    def is_lost(self) -> bool:
        """Whether the run began to train, and has ended or paused without a final score."""
        has_begun = self.facts.get("data_fingerprint")
        return bool(has_begun and self.summary_data.get("status") != "finished")

    @property
    def has_crashed(self) -> bool:
        """Whether an error has ended the run."""
        return self.summary_data.get("status") == "failed"

    @cached_property
    def grpo_steps(self) -> list[dict[str, Any]]:
        """The logged metrics of each GRPO step."""
        lines = (line for line in self.logged_steps() if line["stage"] == "grpo")
        return [step_counts(line, self.config) | line for line in lines]

    @property
    def validations(self) -> list[dict[str, Any]]:
        """The step and the metrics of each of GRPO's validations."""
        return list(self.summary_data.get("stages", {}).get("grpo", {}).get("validations", []))

    def spent(self, axis: Axis) -> dict[int, float]:
        """Return the samples, tokens or the like that GRPO had spent by each of its steps."""
        steps = [line["stage_step"] for line in self.grpo_steps]
        costs = (1 if axis == "steps" else line.get(_COSTS[axis]) or 0 for line in self.grpo_steps)
        first = steps[0] - 1 if steps else 0
        totals = accumulate(costs, initial=first * (axis == "steps"))
        return dict(zip([first, *steps], totals, strict=True))

    @property
    def exclusion_reason(self) -> str | None:
        """The reason why the run can't be compared, or None if it is a finished training run."""
        match self.summary_data:
            case {"status": "finished"}:
                is_known = self.config if self.is_evaluation else self.export.exists()
                return None if is_known else "its settings or its export are gone"
            case {"status": "stopped", "findings": [*_, finding]}:
                return f"stopped by the doctor for {finding['code']}"
            case {"status": "failed", "error": error}:
                return f"failed: {error}"
        return "not finished"

    @property
    def entries(self) -> list[str]:
        """The names of the baselines and stages that the run has evaluated, in order."""
        return [*self.summary_data["eval"]]

    @property
    def finding_codes(self) -> list[str]:
        """The codes of the doctor's findings, in order."""
        return [finding["code"] for finding in self.summary_data.get("findings", [])]

    @property
    def stop_code(self) -> str | None:
        """The finding for which the doctor has stopped the run, if it has."""
        return self.finding_codes[-1] if self.summary_data.get("status") == "stopped" else None

    @property
    def trouble(self) -> str | None:
        """What has gone wrong with the run's training, as a predicate, or None if nothing has."""
        if self.stop_code:
            return f"was stopped for {self.stop_code}"
        if self.is_lost:
            return "crashed" if self.has_crashed else "was killed, is paused or is still running"
        return next((_TROUBLES[code] for code in self.finding_codes if code in _TROUBLES), None)


def find_runs(folders: Sequence[str | Path]) -> list[Run]:
    """Return the runs in or below `folders`, in the order given, and a sweep's in job order."""
    runs_by_path: dict[Path, Run] = {}
    for folder in map(Path, folders):
        if not (runs := sorted(_runs_in(folder.expanduser()), key=_job_order)):
            raise UserError(f"{folder} is neither a run's folder nor a sweep's.")
        runs_by_path |= {run.path: run for run in runs}
    return list(runs_by_path.values())


def finished_runs(runs: Sequence[Run]) -> list[Run]:
    """Return the runs that can be compared, or raise `UserError` with why there are none."""
    if finished := [run for run in runs if not run.exclusion_reason]:
        return finished
    reasons = "".join(f"\n  {run.path}: {run.exclusion_reason}" for run in runs)
    raise UserError(f"No run has finished.{reasons}")


def _runs_in(folder: Path) -> Iterator[Run]:
    """Yield `folder` as a run if it is one, and otherwise the runs at any depth below it."""
    if any((folder / name).is_file() for name in ("summary.json", "config.yaml")):
        yield Run(folder)
    elif folder.is_dir():
        for child in sorted(folder.iterdir()):
            if not child.name.startswith(".") and child.name != "wandb":
                yield from _runs_in(child)


def _job_order(run: Run) -> tuple[Path, int]:
    """Return a sort key for a run: its sweep's folder, then its job number."""
    return run.path.parent, run.facts.get("job") or 0
