"""Giving each arm its own best values of some keys, such as the learning rate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from lever_grpo.config.keys import is_within
from lever_grpo.errors import UserError
from lever_grpo.sweeps.comparison.arms import Arm
from lever_grpo.sweeps.comparison.names import Settings, arm_names, differing_keys, format_setting
from lever_grpo.sweeps.comparison.scores import HeldOutScores


def tuned_keys(tune: Sequence[str], runs: Sequence[Settings]) -> list[str]:
    """Return the differing keys that `sweep.tune` names, or raise `UserError` for one with none."""
    differing = differing_keys(runs)
    for name in tune:
        if not any(is_within(key, [name]) for key in differing):
            raise UserError(
                f"{name} can't be tuned, since it is the same in every run. "
                f"The keys that differ: {', '.join(differing) or 'none'}."
            )
    return [key for key in differing if is_within(key, tune)]


def without(settings: Settings, keys: Sequence[str]) -> Settings:
    """Return the settings without these keys."""
    return {key: value for key, value in settings.items() if key not in keys}


class Tuning:
    """Chooses the best in validation from each set of arms that differ only in the tuned keys.

    They are judged on the seeds that all of them have. One that lost a run comes last.
    """

    def __init__(self, arms: Sequence[Arm], tune: Sequence[str], val: HeldOutScores) -> None:
        self.val = val
        self.keys = tuned_keys(tune, [arm.settings for arm in arms])
        self.candidates: dict[str, list[Arm]] = defaultdict(list)
        names = arm_names([without(arm.settings, self.keys) for arm in arms])
        for name, arm in zip(names, arms, strict=True):
            self.candidates[name].append(arm)
        self.best = {name: self._best(among) for name, among in self.candidates.items()}

    @property
    def arms(self) -> list[Arm]:
        """The chosen arms, named without the tuned keys."""
        return [
            replace(
                arm,
                name=name,
                settings=without(arm.settings, self.keys),
                tuned=" ".join(format_setting(key, arm.settings.get(key)) for key in self.keys),
            )
            for name, arm in self.best.items()
        ]

    def edges(self, renamed: Mapping[str, str]) -> list[str]:
        """Return a sentence for each arm whose best value is the least or greatest tried."""
        return [
            f"For {renamed.get(name, name)}, the best {key} is the {edge} that was tried, "
            f"{best.settings[key]:g}, so a better one may lie beyond the grid's edge."
            for name, best in self.best.items()
            for key in self.keys
            if (edge := _edge(best.settings.get(key), self.candidates[name], key))
        ]

    def _best(self, arms: Sequence[Arm]) -> Arm:
        whole = [arm for arm in arms if not arm.lost] or [x for x in arms if x.runs]
        if not whole:
            return arms[0]
        seeds = set.intersection(*(set(arm.runs) for arm in whole))

        def merit(arm: Arm) -> float:
            runs = (arm.runs[seed] for seed in seeds or arm.runs)
            return self.val.sign * fmean(self.val.of(run).mean() for run in runs)

        return max(whole, key=merit)


def _edge(value: Any, tried: Sequence[Arm], key: str) -> str | None:
    """Say which end of the tried numbers a value is. Nothing lies beyond 0."""
    numbers: list[Any] = [x for arm in tried if type(x := arm.settings.get(key)) in (int, float)]
    if not value or value not in numbers:
        return None
    return {min(numbers): "lowest", max(numbers): "highest"}.get(value)
