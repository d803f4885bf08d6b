"""Local paths in a config are stored absolute, so that a run opens from any folder."""

import re
from pathlib import Path
from typing import Any

from lever_grpo.config.keys import flatten
from lever_grpo.core.seeds import digest

_PATH_OR_NAME = (  # a value that names nothing local stays as it is: it may be on the Hub
    *(f"data.{name}" for name in ("train", "val", "test", "rollouts", "embeddings")),
    "data.media_root",
    "segmenter.name",
    "image_encoder.name",
    "init_from",
    "model.name",
    "selector.encoder",
)
_FUNCTIONS = ("advantage.name", "reward.name", "reward.functions")


def with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    for key in (*_PATH_OR_NAME, *_FUNCTIONS):
        section, _, name = key.rpartition(".")
        owner = values.get(section) if section else values
        if isinstance(owner, dict) and owner.get(name) and owner.get("kind") != "endpoint":
            resolve, value = _function if key in _FUNCTIONS else _path, owner[name]
            owner[name] = list(map(resolve, value)) if isinstance(value, list) else resolve(value)
    if isinstance(values.get("cache_dir"), str) and not values["cache_dir"].startswith("~"):
        values["cache_dir"] = str(Path(values["cache_dir"]).absolute())
    return values


def file_stamps(values: dict[str, Any]) -> dict[str, str]:
    """For each local file or folder that the config names, a value that changes when it does."""
    flat, stamps = flatten(values), {}
    named = [flat.get(key) or [] for key in (*_PATH_OR_NAME, *_FUNCTIONS)]
    for value in (one for own in named for one in (own if isinstance(own, list) else [own])):
        path = Path(split_share(re.sub(r"(?<=\.py):\w+$", "", value))[0])
        if path.is_absolute() and path.exists():
            files = (
                sorted(one for one in path.iterdir() if one.is_file()) if path.is_dir() else [path]
            )
            stamps[str(path)] = digest([(f.stat().st_size, f.stat().st_mtime_ns) for f in files])[
                :12
            ]
    return stamps


def split_share(source: str) -> tuple[str, float]:
    """`rows.json%30` is 30% of that file's rows."""
    found = re.fullmatch(r"(.+)%(100|\d?\d(?:\.\d+)?)", source)
    if found is None or Path(source).expanduser().exists():
        return source, 1.0
    return found[1], float(found[2]) / 100


def _path(value: object) -> object:
    named, _ = split_share(str(value))
    path = Path(named).expanduser()
    return str(path.absolute()) + str(value)[len(named) :] if path.exists() else value


def _function(name: object) -> object:
    file, _, function = str(name).rpartition(":")
    return f"{_path(file)}:{function}" if file.endswith(".py") else name
