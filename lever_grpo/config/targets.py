"""Building the objects that `_target_` names, as Hydra does, or from a user's own file."""

from typing import Any
from urllib.parse import quote

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from lever_grpo.config.functions import blaming, find
from lever_grpo.config.schema import Target
from lever_grpo.errors import UserError
from lever_grpo.runtime import secrets


def build_target(key: str, target: Target) -> Any:
    """Instantiate the section at `key`. A `_target_` at any depth may also be FILE.py:NAME."""
    name = target.get("_target_")
    if not isinstance(name, str):
        raise UserError(f"{key} needs a _target_, such as FILE.py:CLASS or PACKAGE.CLASS.")
    with blaming(f"{key}, which is {name},"):
        try:
            return instantiate(_for_hydra(secrets.revealed(target)), _convert_="all")
        except InstantiationException as error:
            raise error.__cause__ or error from None


def _for_hydra(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_for_hydra, value))
    if isinstance(value, str) and "${" in value:  # it is resolved already, and must stay as it is
        return {"_target_": "urllib.parse.unquote", "_args_": [quote(value)]}
    if not isinstance(value, dict):
        return value
    section = {key: _for_hydra(inner) for key, inner in value.items()}
    name = str(section.get("_target_"))
    return section | {"_target_": find(name)} if ":" in name else section
