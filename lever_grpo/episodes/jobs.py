"""What is done with a user's tools, environments and agents, in the process that holds them."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from lever_grpo.config.functions import accepted_arguments, as_function, signature_of
from lever_grpo.errors import UserError
from lever_grpo.workers.calls import CallFailure, Instance
from lever_grpo.workers.description import names_in, outline_of

_HOOKS = ("reset", "get_reward", "on_reply")  # the public methods that are not tools

ToolDescription = Mapping[str, Any] | bytes  # a JSON schema, or a function's outline


class EnvironmentDescription(NamedTuple):
    """What the trainer needs to know of an environment."""

    hooks: set[str]  # which of those it has, `close` among them
    tools: list[ToolDescription]
    names: set[str]  # that its code mentions


def describe_tools(value: Any, source: str) -> list[ToolDescription]:
    """Describe what an entry of `environment.tools` names: one tool, or a list of them."""
    pairs = _as_pairs(value, source)
    return [_outline(function) if schema is None else schema for schema, function in pairs]


def call_tool(value: Any, source: str, place: int, arguments: Mapping[str, Any]) -> Any:
    """Call the tool at this place of an entry of `environment.tools`."""
    return _called_by_policy(_as_pairs(value, source)[place][1], arguments)


def describe_environment(factory: Any, source: str, instance: Instance) -> EnvironmentDescription:
    """Make an instance, to find its methods."""
    made = instance.value = as_function(factory, source)()
    # The class is asked, since asking the instance would run its properties.
    names = [name for name, _ in inspect.getmembers(type(made), inspect.isfunction)]
    closes = "close" in names and not inspect.signature(made.close).parameters
    hooks = {*_HOOKS, *["close"] * closes} & {*names}
    methods = [getattr(made, name) for name in names if name not in hooks and name[0] != "_"]
    return EnvironmentDescription(hooks, list(map(_outline, methods)), names_in(factory))


def start(
    factory: Callable[[], Any], row: dict[str, Any], offered: dict[str, Any], instance: Instance
) -> Any:
    """Make an instance, and reset it with a row."""
    instance.value = factory()
    return call_with_row(instance.value.reset, row, offered)


def call_method(_: object, name: str, arguments: Mapping[str, Any], instance: Instance) -> Any:
    """Call one of an instance's tools."""
    return _called_by_policy(getattr(instance.value, name), arguments)


def call_hook(_: object, name: str, arguments: tuple[Any, ...], instance: Instance) -> Any:
    """Call one of an instance's hooks. One that could not be made has nothing to close."""
    return instance.value is not None and getattr(instance.value, name)(*deepcopy(arguments))


def describe_agent(agent: Any, source: str) -> set[str]:
    """Return the names that an agent's code mentions, or refuse it."""
    function = as_function(agent, source)
    if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        raise UserError(
            f"The agent {source} has to be `async def`. It can run sync code with "
            "`await asyncio.to_thread(...)`."
        )
    return names_in(function)


def call_with_row(
    function: Callable[..., Any], row: dict[str, Any], offered: dict[str, Any]
) -> Any:
    """Call a function with those columns that it takes, and with what it names of `offered`."""
    signature = signature_of(function)
    arguments = {name: offered[name] for name in offered if name in signature.parameters}
    return function(**accepted_arguments(signature, arguments | deepcopy(row)))


def ignored(_: object) -> None:
    """Drop a result that nobody reads, and that may not be one that can be pickled."""


def _as_pairs(value: Any, source: str) -> list[tuple[Mapping[str, Any] | None, Callable[..., Any]]]:
    """Return each tool's schema if it has one, and its function."""

    def is_pair(tool: Any) -> bool:
        return isinstance(tool, tuple | list) and len(tool) == 2 and isinstance(tool[0], Mapping)

    tools = value if isinstance(value, tuple | list) and not is_pair(value) else [value]
    pairs = (tool if is_pair(tool) else (None, tool) for tool in tools)
    return [(schema, as_function(function, source)) for schema, function in pairs]


def _outline(function: Callable[..., Any]) -> bytes:
    try:
        return outline_of(function)
    except Exception as error:
        raise not_a_tool(getattr(function, "__name__", repr(function)), error) from None


def not_a_tool(name: str, error: Exception) -> UserError:
    """Return the error for a function whose JSON schema can't be written."""
    return UserError(
        f"{name} can't be a tool: {str(error).rstrip('.!')}. A tool is a function with type hints, "
        "and with a docstring that describes each argument under Args, or else a pair of a JSON "
        "schema and a function. An environment's method is no tool if its name starts with _."
    )


def _called_by_policy(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    try:
        signature_of(function).bind(**arguments)
    except TypeError as error:
        raise CallFailure(str(error), str(error), "invalid") from None
    return function(**deepcopy(arguments))
