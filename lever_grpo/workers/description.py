"""What the trainer needs to know of a user's function, found out without importing it there."""

import inspect
import io
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_type_hints

from lever_grpo.config.functions import signature_of

_KNOWN_MODULES = ("builtins", "typing", "types", "collections", "inspect", "PIL")


def names_in(code: Callable[..., Any]) -> set[str]:
    """Return the parameters and the quoted words of a function or a class."""
    code = getattr(code, "func", code)  # of a partial
    methods = filter(inspect.isfunction, vars(code).values()) if inspect.isclass(code) else [code]
    names = {name for x in methods for name in inspect.signature(x).parameters}
    with suppress(OSError, TypeError):
        is_defined = inspect.isroutine(code) or inspect.isclass(code)
        source = inspect.getsource(code if is_defined else type(code))
        names |= set(re.findall(r"""["']([\w -]+)["']""", source))
    return names


def outline_of(function: Callable[..., Any]) -> bytes:
    """Pickle a function's name, docstring, parameters and type hints, for `stand_in`."""
    signature = signature_of(function)
    hints = get_type_hints(function)
    parameters = [
        each.replace(
            annotation=hints.get(name, each.empty),
            default=each.empty if each.default is each.empty else None,
        )
        for name, each in signature.parameters.items()
    ]
    file = io.BytesIO()
    _WithoutOwnClasses(file).dump((function.__name__, inspect.getdoc(function), parameters, hints))
    return file.getvalue()


def stand_in(outline: bytes) -> Callable[..., Any]:
    """Return a function that does nothing, and looks like the one of this outline."""

    def function() -> None:
        pass

    function.__name__, function.__doc__, parameters, hints = pickle.loads(outline)
    function.__annotations__ = hints
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


class _WithoutOwnClasses(pickle.Pickler):
    """Writes a class of the user's as `dict`, which has the same JSON schema: an object."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__.partition(".")[0] not in _KNOWN_MODULES:
            return type, ({},)
        return NotImplemented
