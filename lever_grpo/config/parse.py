"""Validation of plain nested values into a config, with one clear message for each mistake."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from pydantic import ValidationError

from lever_grpo.config import markers as mark
from lever_grpo.config.keys import is_within, unknown_key
from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.schema import Config
from lever_grpo.config.selector import SelectorConfig
from lever_grpo.errors import UserError
from lever_grpo.runtime import console, secrets

SCHEMAS: dict[str, type[Config]] = {"selector": SelectorConfig, "language": LanguageConfig}


@cache
def keys_with(marker: type) -> list[str]:
    """Return the dotted keys of the settings and sections that have `marker` in any recipe."""
    return mark.marked_keys(marker, *SCHEMAS.values())


def parse(values: Mapping[str, Any]) -> Config:
    """Validate `values` against the schema of their `task`, or raise `UserError`."""
    schema = SCHEMAS.get(str(values.get("task")))
    if schema is None:
        raise UserError(f"task={values.get('task')} is not one of: {', '.join(SCHEMAS)}.")
    values = _without_secrets(values)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        messages = [_error_message(problem, values) for problem in error.errors()]
        raise UserError("\n".join(messages)) from None


def refuse_unused(config: Config, overridden_keys: Iterable[str]) -> None:
    """Refuse an override that the run would ignore, or warn if its stage is only skipped."""
    for key in overridden_keys:
        for section, reason in mark.unused_settings(config, mark.Unused).items():
            if is_within(key, [section]):
                raise UserError(f"{key} would have no effect: {reason}.")
        for section, reason in mark.unused_settings(config, mark.Skipped).items():
            if is_within(key, [section]):
                console.warn(f"{key} has no effect: {reason}.")


def _without_secrets(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return settings with a reference in the place of each secret."""
    marked, result = keys_with(mark.MayHoldSecret), dict(values)
    for name, value in values.items():
        if prefix + name in marked:
            result[name] = secrets.concealed(prefix + name, value)
        elif isinstance(value, dict) and not prefix:
            result[name] = _without_secrets(value, f"{name}.")
    return result


def _error_message(problem: Any, values: Mapping[str, Any]) -> str:
    """Return the message for one of pydantic's validation errors."""
    key = _key_at(problem["loc"], values)
    if problem["type"] == "extra_forbidden":
        return unknown_key(key)
    if problem["type"] == "missing":
        return f"The setting {key}.{problem['loc'][-1]} is missing.".replace(" .", " ")
    if problem["type"] in ("union_tag_invalid", "union_tag_not_found"):
        field = problem["ctx"]["discriminator"].strip("'")
        kinds = problem["ctx"].get("expected_tags", "as in the group's other files")
        return f"{key}.{field} has to name the built-in kind that the option sets up: {kinds}."
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(problem["input"], dict):
        return f"In {key}: {message}." if key and key not in message else f"{message}."
    return f"{key}={problem['input']!r} is not allowed: {message}."


def _key_at(location: Iterable[Any], values: Any) -> str:
    """Return the dotted key of an error, without the names that pydantic adds for a union."""
    parts = []
    for part in location:
        if isinstance(values, Mapping) and part in values:
            parts.append(str(part))
            values = values[part]
    return ".".join(parts)
