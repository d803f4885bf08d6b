"""Bringing a stored run's record up to date, so that it keeps the behaviour that it began with."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lever_grpo.config.files import task_defaults
from lever_grpo.config.keys import flatten
from lever_grpo.config.markers import FunctionName, LocalPath
from lever_grpo.config.paths import named_by, split_share
from lever_grpo.core.seeds import digest
from lever_grpo.runs.inputs import Inputs, input_hashes

# What a run did before each of these settings existed. Any other setting that it lacks gets today's
# default.
_BEFORE = {
    "data": {"prompt_columns": [], "on_omission": "warn"},
    "media": {"tiles": False},
    "grpo": {"kl_bias_correction": False},
    "optimizer": {"steps_unused": False},
    "sampler": {"max_staleness": 0},
    "checkpoint": {"mode": "max", "confidence": 0.0},
}
# The same for settings that a config may leave out, so that today's runs can lack them too.
_BEFORE_IF_EARLIER = {
    "lr": {"on_extension": "stretch"},
    "sampler": {"correction": "none", "max_weight": 2.0},
}
# The other settings in which an earlier run may differ from today's defaults.
_CHANGED = (
    "migrated_from",
    *("data.max_test", "data.max_split_test", "chat.wrap_text", "grpo.lr", "sft.lr"),
    *("judge.api_key_env", "model.api_key_env"),
)


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config, with a value for each setting that was added since it was written."""
    before = _merged(_BEFORE, _BEFORE_IF_EARLIER) if _is_earlier(stored) else _BEFORE
    settings = _merged(_merged(task_defaults(stored["task"]), before), stored)
    if settings["data"].pop(
        "legacy", _is_earlier(stored)
    ):  # which version 0.2 set for runs of version 0.1
        settings["migrated_from"] = "0.1"
    return settings


def earlier_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return an earlier release's value of each setting whose default has changed, by key."""
    settings = flatten(migrated(stored)) if _is_earlier(stored) else {}
    changed = [*flatten(_BEFORE), *flatten(_BEFORE_IF_EARLIER), *_CHANGED]
    return {key: value for key, value in settings.items() if key in changed}


def step_counts(line: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, float]:
    """Estimate the samples and tokens of a GRPO step, which earlier releases did not log."""
    grpo = settings["grpo"]
    groups = line.get("groups/count", grpo["prompts_per_step"]) + line.get("groups/replaced", 0)
    samples = groups * (grpo["group_size"] or 8) / grpo["updates_per_rollout"]
    return {"count/samples": samples, "count/tokens": samples * (line.get("length/mean") or 0)}


def stored_precision(record: Mapping[str, Any], is_on_gpu: bool) -> str:
    """Return what `model.dtype=auto` meant to a run, or `auto` if it never loaded its model.

    Earlier releases did not note it. On a CPU they took float32, and on a GPU what we take.
    """
    has_begun = record["data_fingerprint"] is not None
    return str(record.get("precision", "float32" if has_begun and not is_on_gpu else "auto"))


def stored_inputs(record: Mapping[str, Any]) -> Inputs:
    """Return the hashes of a run's inputs.

    An earlier release noted files' sizes and times, so those that are untouched are hashed now.
    """
    if "inputs" in record:
        return dict(record["inputs"])
    named = named_by(LocalPath, record["config"]) | named_by(FunctionName, record["config"])
    code, files = record.get("code", {}), record.get("files", {})

    def content(name: str, hashed: str) -> str:
        path = Path(split_share(name.removeprefix("hf:"))[0])
        has_changed = str(path) in files and _stamp(path) != files[str(path)]
        return str(code.get(name, name if has_changed else hashed))

    present = input_hashes(record["config"])
    return {key: [*map(content, named[key], present[key])] for key in present}


def has_unchanged_files(record: Mapping[str, Any]) -> bool:
    """Return whether an earlier release's run has data files that are untouched since it read them.

    Such a run has no hash of them, and a mended reader may give their rows another fingerprint.
    """
    sources = str(record["config"]["data"])
    stamps = {Path(name): x for name, x in record.get("files", {}).items() if name in sources}
    return bool(stamps) and all(_stamp(path) == stamps[path] for path in stamps)


def stored_has_media(record: Mapping[str, Any], run: Path) -> bool:
    """Return whether a run's rows had media. Before records said so, only its export did."""
    from lever_grpo.rendering.source import has_processor  # transformers is slow to load

    return bool(record.get("has_media", has_processor(run / "export")))


def trained_moments(checkpoint: Mapping[str, Any], trained: Iterable[str]) -> dict[str, Any]:
    """Return a checkpoint's optimiser state, without that of weights which no longer train.

    The first release listed a vision tower's weights as trainable even in a run on text.
    """
    names = list(checkpoint["state_dict"])
    index_of = {name: index for index, name in enumerate(trained)}
    state = checkpoint["optimizer"]["state"]
    if len(names) > len(index_of):
        state = {index_of[names[i]]: state[i] for i in state if names[i] in index_of}
    return {"state": state}


def _is_earlier(stored: Mapping[str, Any]) -> bool:
    return "on_omission" not in stored["data"]


def _stamp(path: Path) -> str:
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    stats = [file.stat() for file in files if file.exists()]
    return digest([(stat.st_size, stat.st_mtime_ns) for stat in stats])[:12]


def _merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with the values of `top` over it, at every depth."""
    both = [key for key in top if isinstance(top[key], dict) and isinstance(base.get(key), dict)]
    merged = {key: _merged(base[key], top[key]) for key in both}
    return copy.deepcopy({**base, **top, **merged})
