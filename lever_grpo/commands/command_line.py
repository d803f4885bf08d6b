"""From a command line, through Hydra, to a job; and from a mistake to one message."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lever_grpo import console
from lever_grpo.commands.job import OF_THIS_MACHINE, Job
from lever_grpo.config.files import CONF, register
from lever_grpo.config.keys import unknown_key
from lever_grpo.config.paths import with_absolute_paths
from lever_grpo.errors import Stopped, Terminated, UserError
from lever_grpo.runs.folder import stored_settings

_COMMAND_KEYS = ("run", "input", "output")
_AS_STORED = "as_stored"
_STOPPED = 3
_MISTAKES = (UserError, HydraException, OmegaConfBaseException, OSError)


def main(config_name: str, run: Callable[[Job], None]) -> None:
    """Run a command. A mistake of the user's ends it with one message and status 1."""
    register()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra's own errors reach the handler below

    @hydra.main(config_path=str(CONF), config_name=config_name, version_base="1.3")
    def start(composed: DictConfig) -> None:
        try:
            run(_job(composed))
        except Stopped:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                raise  # Hydra runs the other jobs first
            _exit_stopped()
        except _MISTAKES as error:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                console.warn(f"This job failed: {_explain(error)}")
                raise  # Hydra runs the other jobs first
            _exit_with(error)

    try:
        _compose_as_stored()
        start()
    except Stopped:
        _exit_stopped()
    except _MISTAKES as error:
        _exit_with(error)
    except (KeyboardInterrupt, Terminated) as stop:
        console.say("Interrupted. The cache and the last checkpoint are kept.")
        sys.exit(143 if isinstance(stop, Terminated) else 130)


def _exit_stopped() -> None:
    sys.exit(_STOPPED if console.is_first_rank() else 0)


def _exit_with(error: Exception) -> None:
    # Every rank has the same error. Lightning would kill the first one if another failed earlier.
    sys.exit(f"Error: {_explain(error)}" if console.is_first_rank() else 0)


def _compose_as_stored() -> None:
    """Hydra takes only the keys that it composes, so a named run's settings become the recipe."""
    named = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
    folder = (named.get("run") or named.get("resume") or "").strip("'\"")
    values = stored_settings(folder) if folder else None
    if values is None or named.get("experiment", _AS_STORED) != _AS_STORED:
        return
    # A group that the user names must stay as Hydra composes it.
    recipe = {k: v for k, v in values.items() if k not in (*named, "resume", *OF_THIS_MACHINE)}
    ConfigStore.instance().store(_AS_STORED, recipe, "experiment", package="_global_")
    if "experiment" not in named:  # the ranks of a DDP run repeat the line with it
        first = next(i for i, one in enumerate(sys.argv) if one.startswith(("run=", "resume=")))
        sys.argv.insert(first, f"experiment={_AS_STORED}")


def _job(composed: DictConfig) -> Job:
    context = HydraConfig.get()
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    own = _COMMAND_KEYS if context.job.config_name != "config" else ()
    arguments = {key: values.pop(key) for key in own if key in values}
    keys = [re.split("[=@]", override.lstrip("+~"))[0] for override in context.overrides.task]
    experiment = context.runtime.choices.get("experiment")
    implied = [*arguments, *(["experiment"] if experiment == _AS_STORED else [])]
    return Job(
        values=with_absolute_paths(values),
        typed=[key for key in keys if key not in implied],
        arguments=arguments,
        folder=Path(context.runtime.output_dir),
        experiment=experiment,
        in_multirun=context.mode == RunMode.MULTIRUN,
    )


def _explain(error: Exception) -> str:
    message = str(error).strip()
    if isinstance(error, MissingMandatoryValue):
        return f"The setting {error.full_key} needs a value."
    if isinstance(error, MissingConfigException) and error.options:
        options = [one for one in error.options if one != _AS_STORED]
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} is not one of: {', '.join(options)}."
    if isinstance(error, UserError | OSError):
        return message
    if mistyped := re.match(r"Could not override '([^']+)'", message):
        return unknown_key(mistyped[1])
    cause = f": {error.__cause__}" if error.__cause__ else ""
    return " ".join(f"Can't read the settings: {message}{cause}".split())
