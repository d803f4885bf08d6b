"""Grouping runs into arms: runs that differ only in their seed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

from lever_grpo.errors import UserError
from lever_grpo.sweeps.comparison.names import Settings, arm_names
from lever_grpo.sweeps.comparison.runs import Run


@dataclass(frozen=True)
class Arm:
    """One configuration in a comparison, with its run for each seed."""

    name: str
    ended: dict[int, Run]  # by seed: those that have finished or were lost
    settings: Settings
    tuned: str = ""  # the values that validation chose for it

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
    settings_of: dict[str, Settings] = {}
    for run, name, each in sorted(
        zip(runs, names, settings, strict=True), key=lambda x: x[0].is_lost
    ):
        seed = run.config["seed"]
        if not (run.is_lost and seed in arms[name]):  # or else it was run again
            # Runs with the same settings and seed differ in their machine, and are arms too.
            labels = chain([name], (f"{name} #{n}" for n in count(2)))
            label = next(x for x in labels if seed not in arms.setdefault(x, {}))
            arms[label][seed] = run
            settings_of[label] = each
    return [Arm(name, dict(sorted(runs.items())), settings_of[name]) for name, runs in arms.items()]


def _name_by_content(key: str, settings: list[Settings], hashes: list[Any]) -> None:
    """Give a setting one value for each content that it names, in all the runs that record that."""
    names: dict[str, Any] = {}
    for each, content in zip(settings, hashes, strict=True):
        if content is not None and key in each:
            is_taken = each[key] in names.values()
            name = f"{each[key]} (version {len(names) + 1})" if is_taken else each[key]
            each[key] = names.setdefault(str(content), name)


def arranged(
    arms: Sequence[Arm], renamed: Mapping[str, str], order: Sequence[str], baseline: str | None
) -> list[Arm]:
    """Rename and order the arms. First is the baseline, or else the first that has finished.

    Each may be given by its old or its new name. Their order never changes which is the baseline.
    """
    known = [arm.name for arm in arms]
    for name in (*renamed, *order):
        if name not in (*known, *renamed.values()):
            raise UserError(f"{name} is not one of the arms: {'; '.join(known)}.")
    arms = [replace(arm, name=renamed.get(arm.name, arm.name)) for arm in arms]
    if len({arm.name for arm in arms}) < len(arms):
        raise UserError("Two arms would have the same name.")
    finished = [arm.name for arm in arms if arm.runs]
    first = finished[0] if baseline is None else renamed.get(baseline, baseline)
    if first not in finished:
        names = "; ".join(finished)
        raise UserError(f"The baseline {baseline} is not one of the finished arms: {names}.")
    places = {renamed.get(name, name): place for place, name in enumerate(order)}
    return sorted(arms, key=lambda arm: (arm.name != first, places.get(arm.name, len(order))))
