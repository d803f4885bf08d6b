"""The commands `train` and `evaluate` as functions, with Python objects among their inputs."""

import gc
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, open_dict

from lever_grpo.commands.command_line import raise_on_sigterm
from lever_grpo.commands.errors import HYDRA_ERRORS, explain
from lever_grpo.commands.evaluating import evaluate
from lever_grpo.commands.job import Job
from lever_grpo.commands.launching import train
from lever_grpo.commands.multirun import AS_STORED, key_of, resolved
from lever_grpo.commands.overrides import prepared
from lever_grpo.config.files import CONF, register
from lever_grpo.config.objects import PREFIX, providing
from lever_grpo.config.paths import with_absolute_paths
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunSource
from lever_grpo.runtime import cluster

_SPLITS = {"train_dataset": "train", "eval_dataset": "val", "test_dataset": "test"}


class Functions(NamedTuple):
    """The arguments of `fit` that are the user's code. Each is None if it was not given."""

    rewards: Any
    tools: Any
    environment_factory: Any
    agent: Any


def fit_run(
    overrides: Sequence[str],
    datasets: Mapping[str, Any],
    functions: Functions,
    callbacks: Sequence[Any],
    output_dir: str | Path | None,
) -> tuple[Path, dict[str, Any]]:
    """Train, and return the run's folder with the objects that its config names.

    `datasets` are keyed by `fit`'s names for them.
    """
    _check_overrides(overrides)
    objects: dict[str, Any] = {}
    settings: dict[str, Any] = {
        f"data.{_SPLITS[name]}": _data_source(name, rows, objects)
        for name, rows in datasets.items()
        if rows is not None
    }
    settings |= (function_settings := _function_settings(functions, objects))
    keys = set(map(key_of, overrides))
    for key in keys & set(settings):
        raise UserError(f"{key} is set twice: by an override, and by an argument of fit.")
    is_custom = bool(function_settings) and not keys & {"experiment", "resume", "branch_from"}
    overrides = [*["experiment=custom"] * is_custom, *overrides, *_torchrun_overrides(keys)]
    with _as_function(objects):
        job = _make_job("config", overrides, settings, output_dir)
        return train(replace(job, callbacks=callbacks)).path, objects


def evaluate_run(
    run: Path, overrides: Sequence[str], objects: Mapping[str, Any], output_dir: str | Path | None
) -> Path:
    """Evaluate a run with the objects that it was given, and return the folder of the scores."""
    _check_overrides(overrides)
    line = [f"run='{run}'", *overrides, *_torchrun_overrides(set(map(key_of, overrides)))]
    with _as_function(objects):
        evaluate(job := _make_job("evaluate", line, {}, output_dir))
    from lever_grpo.runtime import ranks  # torch loads only after the settings are checked

    return ranks.on_rank_zero(lambda: job.folder)


def _check_overrides(overrides: object) -> None:
    if not isinstance(overrides, list | tuple) or not all(isinstance(x, str) for x in overrides):
        raise UserError('The overrides must be a list of strings, such as ["grpo.lr=1e-5"].')


@contextmanager
def _as_function(objects: Mapping[str, Any]) -> Iterator[None]:
    """Run a command's work within the block with these objects, and word its errors for Python."""
    try:
        with providing(objects), raise_on_sigterm():
            yield
    except HYDRA_ERRORS as error:
        raise UserError(explain(error)) from None
    except UserError as error:
        error.args = (str(error).replace("hydra.run.dir", "output_dir"),)
        raise
    finally:
        gc.collect()  # Lightning's objects refer to each other, and would keep the model


def _data_source(name: str, rows: Any, objects: dict[str, Any]) -> str | dict[str, str]:
    """Add rows, or each of several named sets of them, to `objects`. Return their setting."""
    if name != "train_dataset" and isinstance(rows, Mapping):
        objects |= {f"{name}[{key}]": each for key, each in rows.items()}
        return {str(key): f"{PREFIX}{name}[{key}]" for key in rows}
    objects[name] = rows
    return PREFIX + name


def _function_settings(functions: Functions, objects: dict[str, Any]) -> dict[str, Any]:
    """Add the functions to `objects`, and return their settings."""

    def listed(given: Any) -> Sequence[Any]:
        return given if isinstance(given, list | tuple) else [given]

    rewards, tools, factory, agent = functions
    settings: dict[str, Any] = {}
    if rewards is not None:
        settings["reward.functions"] = [_reward_source(each, objects) for each in listed(rewards)]
    if tools:
        settings["environment.tools"] = [_tool_source(each, objects) for each in listed(tools)]
    if agent is not None:
        settings["environment.agent"] = _source("agent", agent, objects)
    source = partial(_source, "environment_factory", objects=objects)
    if isinstance(factory, Mapping):
        settings["environment.factory"] = {str(key): source(factory[key]) for key in factory}
    elif factory is not None:
        settings["environment.factory"] = source(factory)
    return settings


def _reward_source(function: Callable[..., Any] | str, objects: dict[str, Any]) -> str:
    """Return a reward's entry in `reward.functions`."""
    if isinstance(function, str):  # as in TRL, a bare OWNER/NAME or a folder is a reward model
        is_model = ":" not in function and (
            "/" in function or Path(function, "config.json").exists()
        )
        return f"hf:{function}" if is_model else function
    if not callable(function) or hasattr(function, "save_pretrained"):
        raise UserError(
            f"reward_funcs holds a {type(function).__name__}. Each has to be a function, or the "
            "name or folder of a reward model."
        )
    return _source("reward_funcs", function, objects)


def _tool_source(tool: Any, objects: dict[str, Any]) -> str:
    """Return the entry of a function, or of a pair of a JSON schema and a function."""
    if isinstance(tool, tuple):
        return _under_free_name("tool", tool, objects)
    return _source("tools", tool, objects)


def _source(argument: str, function: Any, objects: dict[str, Any]) -> str:
    """Add a function or class to `objects`, under the name that imports it if there is one."""
    if not callable(function):
        raise UserError(f"{argument} takes functions or classes, not a {type(function).__name__}.")
    inner = getattr(function, "func", function)  # of a partial
    name = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__))
    module = getattr(function, "__module__", "__main__")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is function:
        objects[f"{module}:{name}"] = function
        return f"{module}:{name}"
    return _under_free_name(name, function, objects)


def _under_free_name(name: str, value: Any, objects: dict[str, Any]) -> str:
    free = next(x for x in (name, *(f"{name}_{n}" for n in range(2, 999))) if x not in objects)
    objects[free] = value
    return PREFIX + free


def _torchrun_overrides(keys: set[str]) -> list[str]:
    """Return the settings that `torchrun` implies, of those that the user has not set."""
    ranks, on_node = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    if ranks == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return []
    implied = {"trainer": "ddp", "trainer.devices": on_node, "trainer.num_nodes": ranks // on_node}
    return [f"{key}={value}" for key, value in implied.items() if key not in keys]


def _make_job(
    config_name: str,
    overrides: list[str],
    settings: Mapping[str, Any],
    output_dir: str | Path | None,
) -> Job:
    """Compose the overrides as the command would, and put the objects' settings on top."""
    overrides = prepared(overrides)
    with _own_hydra():
        composed: DictConfig = hydra.compose(config_name, overrides, return_hydra_config=True)
    choices = composed.hydra.runtime.choices
    if choices.get("sweep"):
        raise UserError("fit makes one run. Call it in a loop, and then compare the folders.")
    folder = Path(output_dir or composed.hydra.run.dir).expanduser().absolute()
    with open_dict(composed):
        del composed["hydra"]
    values = resolved(composed)
    if "reward.functions" in settings and values["task"] != "language":
        raise UserError("reward_funcs are for language models. A selector's is reward.name.")
    for key, value in settings.items():
        section, _, name = key.partition(".")
        if section not in values:
            raise UserError("tools, environment_factory and agent are for language models.")
        values[section][name] = value
    keys = [key_of(text) for text in overrides if text != f"experiment={AS_STORED}"]
    arguments = {"run": values.pop("run")} if "run" in values else {}
    folder.mkdir(parents=True, exist_ok=True)
    return Job(
        values=with_absolute_paths(values),
        overridden_keys=[key for key in (*keys, *settings) if not key.startswith(("hydra", "run"))],
        arguments=arguments,
        folder=folder,
        source=RunSource(choices.get("experiment"), None, cluster.slurm_job_id()),
    )


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Let Hydra compose our config within the block, even inside the caller's own Hydra app."""
    register()
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers
