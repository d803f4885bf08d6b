"""Helpers for dotted config keys, such as `grpo.lr`."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from lever_grpo.config.files import CONF


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested mappings as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_within(key: str, sections: Iterable[str]) -> bool:
    """Return whether a dotted key is one of `sections`, or lies inside one of them."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def unknown_key(key: str) -> str:
    """Return the error message for a key that the composed config lacks.

    It names the options that do have the key, or else the closest key that exists.
    """
    owners = _owners()
    if key in owners:
        is_for_chat = owners[key] in (["task=language"], ["reward=functions"])
        how = " An experiment such as experiment=custom sets that." * is_for_chat
        return f"The setting {key} exists only with {' or '.join(owners[key])}.{how}"
    close = difflib.get_close_matches(key, owners, n=1, cutoff=0.8)
    hint = f"Did you mean {close[0]}?" if close else "--help lists the settings."
    if not close and key.startswith(("loss.", "advantage.")):
        hint = f"To add it for a function of your own, write +{key}."
    elif not close:
        hint += " So does docs/config.md, and docs/trl.md has their names in TRL."
    return f"There is no setting {key}. {hint}"


def _owners() -> dict[str, list[str]]:
    """Return, for each key in conf/, the group options or commands that have it."""
    owners = defaultdict(list)
    for file in sorted(set(CONF.rglob("*.yaml")) - set(CONF.glob("method/*"))):  # which add no key
        text = file.read_text()
        group = file.parent.name if file.parent != CONF else ""
        prefix = f"{group}." if group and "@package _global_" not in text else ""
        owner = f"{group}={file.stem}" if group else f"the {file.stem} command"
        for key in [group, *flatten(yaml.safe_load(text), prefix)]:
            owners[key].append(owner)
    return owners
