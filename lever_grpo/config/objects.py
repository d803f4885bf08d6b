"""The Python objects that `lever_grpo.fit` was given, which a config names as `fit:NAME`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lever_grpo.errors import UserError

PREFIX = "fit:"
_OBJECTS: ContextVar[Mapping[str, Any]] = ContextVar("objects")


@contextmanager
def providing(objects: Mapping[str, Any]) -> Iterator[None]:
    """Make these objects findable by their names within the block."""
    token = _OBJECTS.set(objects)
    try:
        yield
    finally:
        _OBJECTS.reset(token)


def given_sources() -> set[str]:
    """Return the names that the settings have for the given objects, importable ones included."""
    return {name if ":" in name else PREFIX + name for name in _OBJECTS.get({})}


def lookup(source: str) -> Any:
    """Return the object that `fit:NAME` stands for, or raise `UserError` if it was not given."""
    name, objects = source.removeprefix(PREFIX), _OBJECTS.get({})
    if name not in objects:
        raise UserError(
            f"The run got {name} from lever_grpo.fit, as a Python object. To resume, pass it to "
            "fit again. Otherwise use the run that fit returns, or name files with data.test, "
            "reward.functions, environment.tools, environment.factory and environment.agent."
        )
    return objects[name]
