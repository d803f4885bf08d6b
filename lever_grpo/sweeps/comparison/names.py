"""Naming arms by the settings in which they differ."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import yaml

from lever_grpo.config.files import CONF
from lever_grpo.config.keys import flatten
from lever_grpo.runs.result_settings import result_settings

Settings = dict[str, Any]  # by dotted key

ARM_KEY = "sweep.arm"
LAST_RESORTS = ("rows", "grader")  # hashes, which name an arm only if no setting does
_CONFIG_GROUPS = ("loss", "advantage", "clip", "kl", "lr", "curriculum", "reward")


def arm_settings(config: Mapping[str, Any]) -> Settings:
    """Return the arm's name and the settings that decide the results, bar the seed."""
    return {ARM_KEY: config["sweep"]["arm"]} | result_settings(config, without=["seed"])


def arm_names(runs: Sequence[Settings]) -> list[str]:
    """Name each run's arm by all that differs, bar what follows from its own name or an option."""
    factors = factor_keys(runs)
    others = [key for key in differing_keys(runs) if key not in (*factors, *LAST_RESORTS)]
    if ARM_KEY in factors:
        named = _count_distinct(runs, [ARM_KEY])
        others = [key for key in others if _count_distinct(runs, [ARM_KEY, key]) > named]

    def name(run: Settings) -> str:
        implied = _set_by_options(run, factors)
        shown = [key for key in others if key in run and implied.get(key, ...) != run[key]]
        return " ".join(format_setting(key, run.get(key)) for key in (*factors, *shown))

    return [name(run).strip() or "all" for run in runs]


def factor_keys(runs: Sequence[Settings]) -> list[str]:
    """Return just enough keys to tell the arms apart.

    The arm's own name is tried first, and a config group's name before the keys that it sets.
    """
    chosen: list[str] = []
    for key in sorted(
        differing_keys(runs),
        key=lambda key: (key != ARM_KEY, key != "method", not key.endswith(".name")),
    ):
        if _count_distinct(runs, [*chosen, key]) > _count_distinct(runs, chosen):
            chosen.append(key)
    return chosen


def differing_keys(runs: Sequence[Settings]) -> list[str]:
    """Return the dotted config keys whose values are not the same in all the runs."""
    keys = dict.fromkeys(key for run in runs for key in run)
    return [key for key in keys if _count_distinct(runs, [key]) > 1]


def typed_key(key: str) -> str:
    """Return a key as users type it, which for a config group's name is the group."""
    group = key.removesuffix(".name")
    return group if group in _CONFIG_GROUPS else key


def format_setting(key: str, value: Any) -> str:
    """Format a setting as the override that would set it, or the arm's name as itself."""
    return str(value or "") if key == ARM_KEY else f"{typed_key(key)}={value}"


def _count_distinct(runs: Sequence[Settings], keys: Sequence[str]) -> int:
    """Return how many different combinations of values the runs have for these config keys."""
    return len({repr([run.get(key) for key in keys]) for run in runs})


def _set_by_options(run: Settings, keys: Sequence[str]) -> Settings:
    """Return the values that the run's options of these config groups stand for."""
    groups = (key for key in keys if key == "method" or typed_key(key) != key)
    options = (_option(typed_key(key), str(run.get(key))) for key in groups)
    return {key: value for option in options for key, value in option.items()}


@cache
def _option(group: str, name: str) -> Settings:
    """Return what an option of ours sets, with what the options that it chooses set."""
    files = {path.stem: path for path in (CONF / group).glob("*.yaml")}
    if name not in files:
        return {}
    values = yaml.safe_load(files[name].read_text())
    settings: Settings = {}
    for chosen in values.pop("defaults", []):
        for other, option in chosen.items():
            settings |= _option(other.rpartition("/")[2], option)
    return settings | flatten(values, "" if group == "method" else f"{group}.")
