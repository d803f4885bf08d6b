"""From a command line, through Hydra, to a job with plain settings."""

import copy
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lever_grpo import console
from lever_grpo.config.files import CONF, register
from lever_grpo.config.keys import is_within, unknown_key
from lever_grpo.config.parse import parse, refuse_idle
from lever_grpo.config.paths import with_absolute_paths
from lever_grpo.config.schema import Config
from lever_grpo.errors import UserError

_COMMAND_KEYS = ("run", "input", "output")


@dataclass(frozen=True)
class Job:
    values: dict[str, Any]  # the composed config, resolved
    typed: list[str]  # the keys and groups that the command line set
    arguments: dict[str, Any]  # the command's own keys
    folder: Path
    experiment: str | None
    in_multirun: bool

    def required(self, key: str, example: str) -> str:
        if self.arguments.get(key) is None:
            raise UserError(f"This command needs {key}={example}.")
        return str(self.arguments[key])

    def config(self, stored: Mapping[str, Any] | None = None) -> Config:
        """The checked settings: as composed, or an earlier run's with the typed ones on top."""
        values = self.values if stored is None else _overlay(stored, self.values, self.typed)
        config = parse(values)
        refuse_idle(config, self.typed)
        if self.in_multirun and config.trainer.strategy != "single":
            raise UserError(
                "trainer=ddp starts its ranks by repeating the command, so not in --multirun."
            )
        return config

    def of_this_machine(self) -> dict[str, Any]:
        """The settings that using a finished run does not take over from it."""
        return {key: self.values[key] for key in ("cache_dir", "overwrite", "trainer")}

    def allow_only(self, sections: Iterable[str], command: str) -> None:
        for key in self.typed:
            if not is_within(key, sections):
                raise UserError(f"{key} would have no effect on {command}.")


def main(config_name: str, run: Callable[[Job], None]) -> None:
    """Run a command. A mistake of the user's ends it with one message and status 1."""
    register()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra's own errors reach the handler below

    @hydra.main(config_path=str(CONF), config_name=config_name, version_base="1.3")
    def start(composed: DictConfig) -> None:
        run(_job(composed))

    try:
        start()
    except (UserError, HydraException, OmegaConfBaseException, OSError) as error:
        # Every rank raises the same error. Lightning would kill the first before it could speak.
        if console.is_first_rank():
            sys.exit(f"Error: {_explain(error)}")
    except KeyboardInterrupt:
        console.say("Interrupted. What the reader has scored is cached.")
        sys.exit(130)


def _job(composed: DictConfig) -> Job:
    context = HydraConfig.get()
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    own = _COMMAND_KEYS if context.job.config_name != "config" else ()
    arguments = {key: values.pop(key) for key in own if key in values}
    keys = [re.split("[=@]", override.lstrip("+~"))[0] for override in context.overrides.task]
    return Job(
        values=with_absolute_paths(values),
        typed=[key for key in keys if key not in arguments],
        arguments=arguments,
        folder=Path(context.runtime.output_dir),
        experiment=context.runtime.choices.get("experiment"),
        in_multirun=context.mode == RunMode.MULTIRUN,
    )


def _overlay(base: Mapping[str, Any], top: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    result = copy.deepcopy(dict(base))
    for key in keys:
        *sections, last = key.split(".")
        source, target = top, result
        for section in sections:
            source, target = source.get(section, {}), target.setdefault(section, {})
        if last in source:
            target[last] = source[last]
    return result


def _explain(error: Exception) -> str:
    message = str(error).strip()
    if isinstance(error, UserError | OSError):
        return message
    if isinstance(error, MissingMandatoryValue):
        return f"The setting {error.full_key} needs a value."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} is not one of: {', '.join(error.options)}."
    if mistyped := re.match(r"Could not override '([^']+)'", message):
        return unknown_key(mistyped[1])
    cause = f": {error.__cause__}" if error.__cause__ else ""
    return " ".join(f"Can't read the settings: {message}{cause}".split())
