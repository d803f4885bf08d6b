"""Getting a list of overrides ready for Hydra."""

import re
from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore

from lever_grpo.commands.multirun import AS_STORED, key_of
from lever_grpo.config.files import CONF
from lever_grpo.config.keys import is_within
from lever_grpo.config.markers import MayHoldSecret, PerMachine, TypedText
from lever_grpo.config.parse import keys_with
from lever_grpo.config.section import with_line_breaks
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.settings_file import stored_settings
from lever_grpo.runtime.secrets import concealed

_RUN_KEYS = ("run", "resume", "branch_from")  # each names a run whose settings are taken
_FOLDER_KEYS = (*_RUN_KEYS, "input", "output", "init_from", "hydra.run.dir")
_NO_NAME = r"(?i)(.*,)?([-+.\de]+|true|false)(,.*)?"  # a number or a flag, also in a sweep
METHOD_GROUPS = ("loss", "advantage", "clip", "kl")


def prepared(arguments: Sequence[str]) -> list[str]:
    """Return the arguments as Hydra needs them, and with any earlier run as the experiment."""
    if any(argument.startswith("logger=[") for argument in arguments):  # Hydra would merge them
        raise UserError("logger= takes one option. Add others with +loggers.NAME._target_=CLASS.")
    return _with_stored_settings(list(map(_rewritten, arguments)))


def _rewritten(argument: str) -> str:
    """Return an override without its secrets, with its line breaks, and with its path quoted."""
    key, _, value = argument.partition("=")
    if is_within(key_of(key), keys_with(MayHoldSecret)):  # Hydra and W&B store the command line
        bare = value.strip("'\"")
        safe = value.replace(bare, concealed(key_of(key), bare))
        return argument.replace(f"={value}", f"={safe}")
    if key in keys_with(TypedText) and value != with_line_breaks(value):
        quote = "" if value.startswith(("'", '"')) else '"'
        return f"{key}={quote}{with_line_breaks(value)}{quote}"
    # Hydra crashes on a number for a group, and refuses a name with a list of the options.
    if (CONF / key.lstrip("+")).is_dir() and re.fullmatch(_NO_NAME, value):
        return f"{key}='{value}'"
    # Hydra forbids `=` in a value, and the folder of a sweep's job has one.
    needs_quotes = key in _FOLDER_KEYS and "=" in value and not value.startswith(("'", '"'))
    return f"{key}='{value}'" if needs_quotes else argument


def _escaped(value: Any) -> Any:
    """Return stored settings whose `${...}` are text to OmegaConf, and not interpolations."""
    if isinstance(value, dict):
        return {key: _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _with_stored_settings(arguments: list[str]) -> list[str]:
    """Make the settings of the run that the arguments name the experiment that Hydra composes.

    Hydra accepts overrides only of keys that it has composed, and the run's may not be the default
    experiment's.
    """
    overrides = dict(argument.partition("=")[::2] for argument in arguments)
    key = next(filter(overrides.get, _RUN_KEYS), None)
    folder = overrides[key].strip("'\"") if key else ""
    values = stored_settings(folder) if key else None
    # Hydra has yet to resolve a list or an interpolation, and `run` has its own messages.
    if values is None and key in ("resume", "branch_from") and not re.search("^null$|[,$]", folder):
        RunFolder(folder).record()  # which says that there is no run, before a key is refused
    if values is None or overrides.get("experiment", AS_STORED) != AS_STORED:
        return arguments
    # A group that the user names must stay as Hydra composes it.
    excluded = [*overrides, "resume", "step", *keys_with(PerMachine)]
    excluded += METHOD_GROUPS if "method" in overrides else ()
    recipe = {name: value for name, value in values.items() if name not in excluded}
    for split in ("val", "test"):  # Hydra would add named sets to the stored ones
        if f"data.{split}" in overrides:
            recipe["data"] = recipe["data"] | {split: None}
    ConfigStore.instance().store(AS_STORED, _escaped(recipe), "experiment", package="_global_")
    if "experiment" in overrides:  # a DDP rank is started with the line as rewritten
        return arguments
    first = next(i for i, argument in enumerate(arguments) if argument.startswith(f"{key}="))
    return [*arguments[:first], f"experiment={AS_STORED}", *arguments[first:]]
