"""The message and exit status with which a command ends after a user's mistake."""

import re
import sys
from typing import NoReturn

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lever_grpo.commands.multirun import AS_STORED
from lever_grpo.config.files import CONF
from lever_grpo.config.keys import unknown_key
from lever_grpo.errors import Stopped, UserError
from lever_grpo.runtime import cluster, console

HYDRA_ERRORS = (HydraException, OmegaConfBaseException)
USER_ERRORS = (UserError, OSError, *HYDRA_ERRORS)
_STOPPED_STATUS = 3
_NUMBER_KEYS = {"lr": "grpo.lr", "kl": "kl.beta", "clip": "clip.high"}  # by group


def exit_with(error: Exception) -> NoReturn:
    """Exit with status 3 if the doctor stopped the run, or else with the message and status 1."""
    # Connected ranks all raise the error, and rank 0 reports it. Lightning would kill rank 0 first
    # if another rank exited with a failure.
    if cluster.has_joined() and not cluster.is_first_rank():
        sys.exit(0)
    message = console.printable(f"Error: {explain(error)}")
    sys.exit(_STOPPED_STATUS if isinstance(error, Stopped) else message)


def explain(error: Exception) -> str:
    """Return the message for a user's mistake, with Hydra's and OmegaConf's errors reworded."""
    message = str(error).strip()
    if isinstance(error, MissingMandatoryValue):
        return f"The setting {error.full_key} needs a value."
    if isinstance(error, MissingConfigException) and error.options:
        options = [option for option in error.options if option != AS_STORED]
        group, name = re.findall("(hydra/[^/]+|[^/]*)/?(.*)", str(error.missing_cfg_file))[0]
        return f"{group}={name} is not one of: {', '.join(options)}.{_likely_meant(group, name)}"
    if isinstance(error, UserError | OSError):
        return message
    if mistyped := re.match(r"Could not override '([^']+)'", message):
        return unknown_key(mistyped[1])
    cause = f": {error.__cause__}" if error.__cause__ else ""
    return " ".join(f"Can't read the settings: {message}{cause}".split())


def _likely_meant(group: str, name: str) -> str:
    """Return a sentence on the override that was probably meant, if there is one."""
    if group in ("model", "loss", "advantage") and re.search("[/:]", name):
        return f" For your own, write {group}.name={name}."
    if group in _NUMBER_KEYS and re.match(r"[.\d]", name):
        return f" For a number, write {_NUMBER_KEYS[group]}={name}."
    is_method = group == "loss" and (CONF / "method" / f"{name}.yaml").is_file()
    return f" There is method={name}." if is_method else ""
