"""Local paths in a config are stored absolute, so that a run opens from any folder."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lever_grpo.config.keys import flatten, is_within
from lever_grpo.config.markers import FunctionName, LocalPath
from lever_grpo.config.parse import keys_with


def with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Make the local paths in `values` absolute, in place, and return `values`."""
    convert_paths(values, _absolute_path)
    for key in ("cache_dir", "resume"):
        if isinstance(values.get(key), str) and not values[key].startswith("~"):
            values[key] = str(Path(values[key]).absolute())
    nested = [values["callbacks"], values["loggers"]]
    for value in nested:  # which grows by what each of them holds
        if isinstance(value, dict) and isinstance(value.get("_target_"), str):
            value["_target_"] = _with_converted_file(_absolute_path, value["_target_"])
        if isinstance(value, dict | list):
            nested += value.values() if isinstance(value, dict) else value
    return values


def convert_paths(values: dict[str, Any], convert: Callable[[str], str]) -> None:
    """Convert, in place, every setting that may be a local path, and each function's file."""
    in_function = partial(_with_converted_file, convert)
    for marker, change in ((LocalPath, convert), (FunctionName, in_function)):
        for key in keys_with(marker):
            prefix, _, name = key.rpartition(".")
            section: Any = values.get(prefix) if prefix else values
            # A served model's name is the server's, even if a local folder has that name too.
            is_local = isinstance(section, dict) and not section.get("base_url")
            if is_local and section.get(name):
                section[name] = _converted(section[name], change)


def own_functions(values: dict[str, Any]) -> list[tuple[Path, str]]:
    """Return the file and the name of each FILE.py:FUNCTION in the config."""
    names = (name for listed in named_by(FunctionName, values).values() for name in listed)
    matches = (re.fullmatch(r"(.+\.py):(\w+)", name) for name in names)
    return [(Path(match[1]).expanduser(), match[2]) for match in matches if match]


def named_by(marker: type, values: dict[str, Any]) -> dict[str, list[str]]:
    """Return the names that each setting with this marker holds, by its dotted key."""
    marked = keys_with(marker)
    settings = {key: x for key, x in flatten(values).items() if x and is_within(key, marked)}
    return {key: x if isinstance(x, list) else [x] for key, x in settings.items()}


def split_share(source: str) -> tuple[str, float]:
    """Split a source into its name and the share of its rows to use: `a.json%30` gives 0.3."""
    match = re.fullmatch(r"(.+)%(100|\d?\d(?:\.\d+)?)", source)
    if match is None or Path(source).expanduser().exists():
        return source, 1.0
    return match[1], float(match[2]) / 100


def _converted(value: Any, convert: Callable[[str], str]) -> object:
    """Convert a text, or each one in a list or in a dict of named sets."""
    if isinstance(value, dict):
        return {name: _converted(inner, convert) for name, inner in value.items()}
    if isinstance(value, list):
        return [_converted(inner, convert) for inner in value]
    return convert(value) if isinstance(value, str) else value


def _absolute_path(value: str) -> str:
    """Return the value with its path made absolute, or unchanged if it names nothing local."""
    source, _ = split_share(value)
    path = Path(source).expanduser()
    return str(path.absolute()) + value[len(source) :] if path.exists() else value


def _with_converted_file(convert: Callable[[str], str], name: str) -> str:
    """Return FILE.py:FUNCTION or hf:FOLDER with its path converted, and any other name as it is."""
    if name.startswith("hf:"):
        return f"hf:{convert(name.removeprefix('hf:'))}"
    file, _, function = name.rpartition(":")
    return f"{convert(file)}:{function}" if file.endswith(".py") else name
