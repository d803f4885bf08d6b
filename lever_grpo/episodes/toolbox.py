"""Finding the tools, environments or agent that the settings name, and what each of them offers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from transformers.utils.chat_template_utils import get_json_schema

from lever_grpo.config.environment import EnvironmentSettings
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.chat.tools import Tools, tool_names, tools_in
from lever_grpo.episodes import jobs
from lever_grpo.errors import UserError
from lever_grpo.workers.calls import Call, CallFailure, Code, Instance
from lever_grpo.workers.description import stand_in
from lever_grpo.workers.placement import Pool, Role, Workers, ask
from lever_grpo.workers.pool import ProcessPool


class Placed(NamedTuple):
    """Some of the user's code, and the pool that calls it."""

    code: Code
    pool: Pool


@dataclass(frozen=True)
class EnvironmentFactory:
    """What the episodes of one factory have in common. Those with tools alone have no factory."""

    placed: Placed | None
    tools: Tools  # the run's functions, and then its own methods
    hooks: frozenset[str] = frozenset()

    @property
    def source(self) -> str:
        """The factory's name in the settings."""
        return self.placed.code.source if self.placed else ""


class Toolbox:
    """A run's tools and environments, or its agent. Each is loaded when it is first needed."""

    def __init__(self, settings: EnvironmentSettings, workers: Workers) -> None:
        self.settings = settings
        self.workers = workers
        self.call = partial(Call, timeout=settings.timeout, setting="environment.timeout")
        self._tools = [self._placed("tool", source) for source in settings.tools]
        self._factories = {x: self._placed("environment", y) for x, y in settings.factories.items()}
        self._agent = self._placed("agent", settings.agent) if settings.agent else None
        self._names: set[str] = set()

    @property
    def has_reward(self) -> bool:
        """Whether an environment or the agent may give a reward."""
        return bool(self.agent) or any("get_reward" in x.hooks for x in self.factories.values())

    @property
    def names(self) -> set[str]:
        """The names that the code of the environments or the agent mentions."""
        return self._names if self.agent or self.factories else set()

    @property
    def has_environments_in_workers(self) -> bool:
        """Whether the environments' instances live in other processes."""
        return any(isinstance(x.pool, ProcessPool) for x in self._factories.values())

    @property
    def runs_inline(self) -> bool:
        """Whether any call would hold up the thread that makes it."""
        return any(x.pool.is_inline for x in (*self._tools, *self._factories.values()))

    @cached_property
    def agent(self) -> Placed | None:
        """The agent, if the run has one."""
        if self._agent:
            code, pool = self._agent
            call = Call(jobs.describe_agent, code, (code.source,))
            self._names |= ask(pool, call, f"The agent {code.source}")
        return self._agent

    @cached_property
    def functions(self) -> dict[str, tuple[Placed, int]]:
        """The tools that belong to no environment: by name, their entry and their place in it."""
        places = [(x, i) for x, schemas in self._described for i in range(len(schemas))]
        return dict(zip(tool_names(self._schemas), places, strict=True))

    @cached_property
    def factories(self) -> dict[str | None, EnvironmentFactory]:
        """The environments' factories, by the name that rows give. A single one is under None."""
        inspected = {name: self._inspect(placed) for name, placed in self._factories.items()}
        return inspected or {None: EnvironmentFactory(None, self._schemas)}

    def factory_of(self, row: ChatRow) -> EnvironmentFactory:
        """Return the factory of a row's environment, or raise ValueError if it names none."""
        if None in self.factories:
            return self.factories[None]
        if (name := str(row.columns.get("environment"))) not in self.factories:
            known = ", ".join(map(str, self.factories))
            raise ValueError(f"its environment column has {name[:40]}, and not one of: {known}")
        return self.factories[name]

    @cached_property
    def _described(self) -> list[tuple[Placed, Tools]]:
        described = []
        for code, pool in self._tools:
            call = Call(jobs.describe_tools, code, (code.source,))
            tools = ask(pool, call, f"The tool {code.source}")
            described.append((Placed(code, pool), _schemas_of(tools)))
        return described

    @property
    def _schemas(self) -> Tools:
        return _distinct([schema for _, schemas in self._described for schema in schemas])

    def _placed(self, role: Role, source: str) -> Placed:
        return Placed(Code(source), self.workers.pool_for(role, source))

    def _inspect(self, placed: Placed) -> EnvironmentFactory:
        """Make one instance, to find its methods, and close it again."""
        (code, pool), instances = placed, (Instance(),)
        subject = f"The environment {code.source}"
        found = ask(
            pool, self.call(jobs.describe_environment, code, (code.source,), instances), subject
        )
        if "close" in found.hooks:
            closing = self.call(jobs.call_hook, code, ("close", ()), instances, jobs.ignored)
            with suppress(CallFailure):  # it may count on having been reset
                pool.submit(closing).result()
        if "reset" not in found.hooks:
            raise UserError(f"{subject} has no method reset.")
        self._names |= found.names
        tools = _distinct([*self._schemas, *_schemas_of(found.tools)])
        return EnvironmentFactory(placed, tools, frozenset(found.hooks))


def _schemas_of(tools: Sequence[jobs.ToolDescription]) -> Tools:
    """Return tools' JSON schemas, in the form that `transformers` gives a chat template."""
    schemas = []
    for tool in tools:
        if isinstance(tool, bytes):
            function = stand_in(tool)
            try:
                schemas.append(get_json_schema(function))
            except Exception as error:  # it has several errors of its own, and lets others through
                raise jobs.not_a_tool(function.__name__, error) from None
        elif wrapped := tools_in(dict(tool)):
            schemas.append(dict(wrapped[0]))
        else:
            raise UserError(f"A tool's JSON schema needs a name, and is {str(tool)[:60]}.")
    return schemas


def _distinct(schemas: Tools) -> Tools:
    for name in (names := tool_names(schemas)):
        if names.count(name) > 1:
            raise UserError(f"There are two tools named {name}. Rename one.")
    return tuple(schemas)
