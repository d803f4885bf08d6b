"""Finding runs in folders, and grouping them into arms: runs that differ only in their seed."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any

from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.result_settings import result_settings

Settings = dict[str, Any]  # by dotted key

_ARM_KEY = "sweep.arm"
_TROUBLES = {"collapse": "collapsed", "reward_hacking": "gamed the reward"}
_CONFIG_GROUPS = ("loss", "advantage", "clip", "kl", "lr", "curriculum", "reward")


class Run(RunFolder):
    """A run's folder, with the files that a comparison needs read once and cached."""

    @cached_property
    def summary_data(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return self.summary()

    @cached_property
    def config(self) -> dict[str, Any]:
        """The run's settings, as nested dicts."""
        return self.settings()

    @cached_property
    def flat_config(self) -> Settings:
        """The arm's name and the settings that decide the results, bar the seed, by dotted key."""
        return arm_settings(self.config)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The content of config.yaml, or nothing if the run was refused before it had one."""
        return self.record() if self.has_record() else {}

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
        return [line for line in self.logged_steps() if line["stage"] == "grpo"]

    @property
    def exclusion_reason(self) -> str | None:
        """The reason why the run can't be compared, or None if it is a finished training run."""
        match self.summary_data:
            case {"status": "finished"}:
                return None if self.export.exists() else "not a training run"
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


@dataclass(frozen=True)
class Arm:
    """One configuration in a comparison, with its run for each seed."""

    name: str
    ended: dict[int, Run]  # by seed: those that have finished or were lost

    @property
    def runs(self) -> dict[int, Run]:
        """The runs that have finished, by seed."""
        return {seed: run for seed, run in self.ended.items() if not run.is_lost}

    @property
    def lost(self) -> dict[int, Run]:
        """The runs that the doctor has stopped, or that have crashed or not ended, by seed."""
        return {seed: run for seed, run in self.ended.items() if run.is_lost}

    @property
    def lost_counts(self) -> str:
        """The numbers of its lost runs by kind, such as "2 crashed", or else nothing."""
        kinds = Counter(
            "stopped" if run.stop_code else "crashed" if run.has_crashed else "unfinished"
            for run in self.lost.values()
        )
        return ", ".join(f"{count} {kind}" for kind, count in kinds.items())

    @property
    def troubles(self) -> dict[int, str]:
        """What has gone wrong with each run that was lost, collapsed or gamed the reward."""
        return {seed: run.trouble for seed, run in self.ended.items() if run.trouble}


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


def group_into_arms(runs: Sequence[Run], grader_of: Callable[[Run], str | None]) -> list[Arm]:
    """Group finished and lost runs into arms, each named by the settings that set it apart.

    Runs are pooled only if their files, their code, their rows and their grader are the same.
    """
    settings = [dict(run.flat_config) for run in runs]
    for key in {key for run in runs for key in run.facts.get("inputs", {})}:
        _name_by_content(key, settings, [run.facts.get("inputs", {}).get(key) for run in runs])
    graders = list(map(grader_of, runs))
    usual = next(filter(None, graders), None)
    for each, run, grader in zip(settings, runs, graders, strict=True):
        each |= {"rows": run.facts["data_fingerprint"], "grader": grader or usual}
    names = arm_names(settings)
    arms: dict[str, dict[int, Run]] = {name: {} for name in names}
    for run, name in sorted(zip(runs, names, strict=True), key=lambda pair: pair[0].is_lost):
        seed = run.config["seed"]
        if not (run.is_lost and seed in arms[name]):  # or else it was run again
            # Runs with the same settings and seed differ in their machine, and are arms too.
            labels = chain([name], (f"{name} #{n}" for n in count(2)))
            arms[next(x for x in labels if seed not in arms.setdefault(x, {}))][seed] = run
    return [Arm(name, dict(sorted(by_seed.items()))) for name, by_seed in arms.items()]


def _name_by_content(key: str, settings: list[Settings], hashes: list[Any]) -> None:
    """Give a setting one value for each content that it names, in all the runs that record that."""
    names: dict[str, Any] = {}
    for each, content in zip(settings, hashes, strict=True):
        if content is not None and key in each:
            is_taken = each[key] in names.values()
            name = f"{each[key]} (version {len(names) + 1})" if is_taken else each[key]
            each[key] = names.setdefault(str(content), name)


def arm_settings(config: Mapping[str, Any]) -> Settings:
    """Return the arm's name and the settings that decide the results, bar the seed."""
    return {_ARM_KEY: config["sweep"]["arm"]} | result_settings(config, without=["seed"])


def arm_names(runs: Sequence[Settings]) -> list[str]:
    """Name each run's arm by just enough settings to tell the arms apart.

    The arm's own name is tried first, and a config group's name before the keys that the group
    sets.
    """
    chosen: list[str] = []
    for key in sorted(
        differing_keys(runs),
        key=lambda key: (key != _ARM_KEY, key != "method", not key.endswith(".name")),
    ):
        if _count_distinct(runs, [*chosen, key]) > _count_distinct(runs, chosen):
            chosen.append(key)
    names = (" ".join(_format_setting(key, run.get(key)) for key in chosen) for run in runs)
    return [name.strip() or "all" for name in names]


def differing_keys(runs: Sequence[Settings]) -> list[str]:
    """Return the dotted config keys whose values are not the same in all the runs."""
    keys = dict.fromkeys(key for run in runs for key in run)
    return [key for key in keys if _count_distinct(runs, [key]) > 1]


def _count_distinct(runs: Sequence[Settings], keys: Sequence[str]) -> int:
    """Return how many different combinations of values the runs have for these config keys."""
    return len({repr([run.get(key) for key in keys]) for run in runs})


def _format_setting(key: str, value: Any) -> str:
    """Format a setting as the override that would set it, or the arm's name as itself."""
    if key == _ARM_KEY:
        return str(value or "")
    group = key.removesuffix(".name")
    return f"{group if group in _CONFIG_GROUPS else key}={value}"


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
