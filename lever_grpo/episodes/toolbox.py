"""Finding the tools and environments that the settings name, and what each of them offers."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from lever_grpo.config.environment import EnvironmentSettings
from lever_grpo.config.functions import find
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.chat.tools import Tools, tool_names
from lever_grpo.errors import UserError
from lever_grpo.workers.worker import CallFailure, Worker

_HOOKS = ("reset", "get_reward", "on_reply")  # the public methods that are not tools


@dataclass(frozen=True)
class EnvironmentFactory:
    """What the episodes of one factory have in common. Those with tools alone have no factory."""

    source: str  # its name in the settings
    factory: Callable[[], Any] | None
    tools: Tools  # the run's functions, and then its own methods
    has_reward: bool = False
    answers_replies: bool = False
    closes: bool = False


class Toolbox:
    """A run's tools and environments. The user's code is loaded when it is first needed."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        self.settings = settings
        self._context = copy_context()  # which holds the objects that `fit` was given

    @cached_property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The tools that belong to no environment, by name."""
        found = [self._context.run(find, source) for source in self.settings.tools]
        return dict(zip(tool_names(_schemas(found)), found, strict=True))

    @cached_property
    def factories(self) -> dict[str | None, EnvironmentFactory]:
        """The environments' factories, by the name that rows give. A single one is under None."""
        named = self.settings.factory
        if named is None:
            return {None: EnvironmentFactory("", None, _schemas([*self.functions.values()]))}
        sources: dict[Any, str] = named if isinstance(named, dict) else {None: named}
        return {name: self._inspect(source) for name, source in sources.items()}

    def factory_of(self, row: ChatRow) -> EnvironmentFactory:
        """Return the factory of a row's environment, or raise ValueError if it names none."""
        if None in self.factories:
            return self.factories[None]
        if (name := str(row.columns.get("environment"))) not in self.factories:
            known = ", ".join(map(str, self.factories))
            raise ValueError(f"its environment column has {name[:40]}, and not one of: {known}")
        return self.factories[name]

    def _inspect(self, source: str) -> EnvironmentFactory:
        """Make one instance, to find its methods, and close it again."""
        factory, worker = self._context.run(find, source), Worker(self.settings)
        try:
            instance = worker.call(factory)
        except CallFailure as failure:
            worker.stop()
            raise UserError(f"The environment {source} {failure.description}.") from None
        # The class is asked, since asking the instance would run its properties.
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        closes = "close" in names and not inspect.signature(instance.close).parameters
        if closes:
            with suppress(CallFailure):  # it may count on having been reset
                worker.call(instance.close)
        worker.stop()
        if "reset" not in names:
            raise UserError(f"The environment {source} has no method reset.")
        reserved = (*_HOOKS, "close") if closes else _HOOKS
        methods = [getattr(instance, x) for x in names if x not in reserved and x[0] != "_"]
        tools = _schemas([*self.functions.values(), *methods])
        hooks = {"has_reward": "get_reward" in names, "answers_replies": "on_reply" in names}
        return EnvironmentFactory(source, factory, tools, closes=closes, **hooks)


def _schemas(functions: list[Callable[..., Any]]) -> Tools:
    """Return the functions' JSON schemas, as `transformers` writes them for a chat template."""
    schemas = []
    for function in functions:
        try:
            schemas.append(get_json_schema(function))
        except Exception as error:  # it has several errors of its own, and lets others through
            raise UserError(
                f"{getattr(function, '__qualname__', function)} can't be a tool: "
                f"{str(error).rstrip('.!')}. A tool is a function with type hints, and with a "
                "docstring that describes each argument under Args. An environment's method is no "
                "tool if its name starts with _."
            ) from None
    for name in (names := tool_names(schemas)):
        if names.count(name) > 1:
            raise UserError(f"There are two tools named {name}. Rename one.")
    return tuple(schemas)
