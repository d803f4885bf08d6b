"""From plain nested values to a checked config, or to one message that says what is wrong."""

import copy
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from omegaconf import OmegaConf
from pydantic import ValidationError

from lever_grpo.config.files import CONF
from lever_grpo.config.keys import is_within, unknown_key
from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.schema import Config
from lever_grpo.config.selector import SelectorConfig
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

SCHEMAS: dict[str, type[Config]] = {"selector": SelectorConfig, "language": LanguageConfig}


def parse(values: Mapping[str, Any]) -> Config:
    schema = SCHEMAS.get(str(values.get("task")))
    if schema is None:
        raise UserError(f"task={values.get('task')} is not one of: {', '.join(SCHEMAS)}.")
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = [_describe(problem, values) for problem in error.errors()]
        raise UserError("\n".join(problems)) from None


def refuse_idle(config: Config, typed: Iterable[str]) -> None:
    """Refuse, or warn of, keys from the command line that the run would ignore."""
    for key in typed:
        for section, reason in config.idle_settings().items():
            if is_within(key, [section]):
                raise UserError(f"{key} would have no effect: {reason}.")
        for section, reason in config.skipped_settings().items():
            if is_within(key, [section]):
                console.warn(f"{key} has no effect: {reason}.")


def with_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config, with today's defaults for the keys added since it was written."""
    return _merged(copy.deepcopy(_defaults(stored["task"])), stored)


@cache
def _defaults(task: str) -> dict[str, Any]:
    files = [CONF / "config.yaml", CONF / "task" / f"{task}.yaml"]
    defaults: Any = OmegaConf.to_container(OmegaConf.merge(*map(OmegaConf.load, files)))
    return {key: value for key, value in defaults.items() if key not in ("defaults", "hydra")}


def _merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    both = [key for key in top if isinstance(top[key], dict) and isinstance(base.get(key), dict)]
    return {**base, **top, **{key: _merged(base[key], top[key]) for key in both}}


def _describe(problem: Any, values: Mapping[str, Any]) -> str:
    key = _key_at(problem["loc"], values)
    if problem["type"] == "extra_forbidden":
        return unknown_key(key)
    if problem["type"] == "missing":
        return f"The setting {key}.{problem['loc'][-1]} is missing.".replace(" .", " ")
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(problem["input"], dict):
        return f"In {key}: {message}." if key and key not in message else f"{message}."
    return f"{key}={problem['input']!r} is not allowed: {message}."


def _key_at(location: Iterable[Any], values: Any) -> str:
    """The dotted key, without the names that pydantic adds for the members of a union."""
    parts = []
    for part in location:
        if isinstance(values, Mapping) and part in values:
            parts.append(str(part))
            values = values[part]
    return ".".join(parts)
