"""Loading of the functions that the config names: built-in ones, or the user's own."""

import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from lever_grpo.config import objects
from lever_grpo.core.seeds import digest
from lever_grpo.errors import UserError
from lever_grpo.runtime import secrets

_imported_contents: dict[Path, bytes] = {}


def bind(
    section: str,
    name: str,
    built_in: Mapping[str, Callable[..., Any]],
    arguments: dict[str, Any],
    offered: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Return the function called `name`, with all but its first parameter set from `arguments`.

    `name` is a key of `built_in`, or a user's function. `section` is the config's, for messages.
    Of the `offered` arguments, the function gets those that it takes.
    """
    if name not in built_in and ":" not in name:
        raise UserError(
            f"{section}.name={name} is neither FILE.py:FUNCTION, nor MODULE:FUNCTION, "
            f"nor one of: {', '.join(built_in)}."
        )
    function = built_in.get(name) or find(name)
    accepted = accepted_arguments(signature_of(function), offered or {})
    arguments = accepted | secrets.revealed(arguments)
    try:
        signature_of(function).bind(None, **arguments)
    except TypeError as error:
        hint = "" if name in built_in else " With a **settings parameter it takes any."
        raise UserError(f"The settings under {section} do not fit {name}: {error}.{hint}") from None
    return functools.partial(function, **arguments)


def find(name: str) -> Callable[..., Any]:
    """Import and return the function named `file.py:function` or `package.module:function`."""
    return as_function(find_object(name), name)


def as_function(value: Any, name: str) -> Callable[..., Any]:
    """Return what a name has given, or raise `UserError` if that can't be called."""
    if not callable(value):
        raise UserError("{} has no function {}.".format(*name.rsplit(":", 1)))
    function: Callable[..., Any] = value
    return function


def find_object(name: str) -> Any:
    """Import and return whatever `file.py:name` or `package.module:name` is."""
    if name.startswith(objects.PREFIX):
        return objects.lookup(name)
    source, _, attribute = name.rpartition(":")
    is_file = source.endswith(".py")
    # The working folder is importable, as under `python -m`, and so are a file's neighbours.
    folders = [Path.cwd(), *([Path(source).resolve().parent] if is_file else [])]
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    try:
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except (ImportError, OSError, SyntaxError, ValueError) as error:
        raise UserError(f"Can't load {name}: {error}.") from None
    if not hasattr(module, attribute):
        raise UserError(f"{source} has no function {attribute}.")
    return getattr(module, attribute)


@contextmanager
def blaming(
    subject: str, is_ours: Callable[[Exception], bool] = lambda error: False
) -> Iterator[Callable[[str], UserError]]:
    """Turn an error in the user's code into a `UserError` that names `subject` and the line.

    It yields a function that words any other fault of that code in the same way. An error that
    `is_ours` to deal with is left as it is.
    """

    def fault(what: str) -> UserError:
        return UserError(f"{subject} {what}.")

    try:
        yield fault
    except Exception as error:
        if isinstance(error, UserError) or is_ours(error):
            raise
        raise fault(describe_raised(error, callers=2)) from error


def describe_raised(error: BaseException, callers: int) -> str:
    """Say what a user's function raised, and at which line, below this many frames of ours."""
    frames = traceback.extract_tb(error.__traceback__)[callers:]
    source = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"raised {type(error).__name__}({secrets.message_of(error)}){source}"


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature to call a function by, which may be that of one of its decorators.

    `functools.wraps` gives a wrapper the inner function's signature. That is right only if the
    wrapper passes its keywords on, and needs none that the inner function lacks.
    """
    inner, layer = inspect.signature(function), function
    while hasattr(layer, "__wrapped__"):
        with suppress(ValueError):  # a compiled wrapper, such as a cache, has no signature
            own = inspect.signature(layer, follow_wrapped=False)
            required = {
                name
                for name, parameter in own.parameters.items()
                if parameter.default is parameter.empty
                and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            }
            if not _takes_any_keyword(own) or required - {"self", *inner.parameters}:
                return own
        layer = layer.__wrapped__
    return inner


def accepted_arguments(signature: inspect.Signature, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return those of the keywords that a function with this signature takes."""
    if _takes_any_keyword(signature):
        return keywords
    return {name: keywords[name] for name in signature.parameters if name in keywords}


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())


def _is_importable_by_stem(path: Path) -> bool:
    """Return whether `import STEM` finds this very file, and not another module of that name."""
    importlib.invalidate_caches()  # the file may be newer than Python's listing of its folder
    spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
    return bool(spec and spec.origin and Path(spec.origin).resolve() == path)


def _import_file(path: Path) -> ModuleType:
    """Import a Python file by its path, and again only if it has changed.

    It gets its own name if that is free, since a spawned worker imports its functions by name.
    """
    path = path.expanduser().resolve()
    name = f"{path.stem}_{digest(str(path))[:8]}"
    content = path.read_bytes()
    if _imported_contents.get(path, content) != content:
        sys.modules.pop(path.stem if _is_importable_by_stem(path) else name, None)
        # Python trusts its bytecode while the file keeps its length and its time in seconds.
        Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
    _imported_contents[path] = content
    if name not in sys.modules:
        if _is_importable_by_stem(path):
            return importlib.import_module(path.stem)
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ImportError("it is not a Python file")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
