"""One episode's side of the user's code: its environment's instance, and the tools it may call."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from lever_grpo.core.episodes import ToolCall
from lever_grpo.data.chat.conversations import ChatRow, Message
from lever_grpo.data.chat.tools import tool_names
from lever_grpo.data.media import media_columns
from lever_grpo.episodes import jobs
from lever_grpo.episodes.content import as_content, as_messages
from lever_grpo.episodes.loop import result_of
from lever_grpo.episodes.rewards.scoring import validate_reward
from lever_grpo.episodes.toolbox import Toolbox
from lever_grpo.runtime import console
from lever_grpo.workers.calls import CallFailure, Home, Instance, InstanceLost

_ERROR_CHARACTERS = 200  # of those that the doctor keeps


class Environment:
    """The tools and the environment of one episode. Its hooks raise `CallFailure`.

    `seed` is its group's, and `index` its place in that. `home` is where its instance lives.
    """

    def __init__(self, toolbox: Toolbox, row: ChatRow, seed: int, index: int, home: Home) -> None:
        self.toolbox = toolbox
        self.row = row
        self.type = toolbox.factory_of(row)
        self.instance = Instance(home) if self.type.placed else None
        self._seed = seed
        self._index = index
        self._call_seeds = (("call", seed, index, number) for number in itertools.count())
        self._closing: Future[Any] | None = None

    async def reset(self) -> list[Message]:
        """Make any instance, call its `reset` with the row, and return what it adds to the prompt.

        All of a group draw the same random numbers in it, so that they pose the same problem.
        """
        if self.instance is None:
            return []
        arguments = row_arguments(self.row), seed_arguments(self._seed, self._index)
        convert = partial(as_messages, is_prompt=True)
        seeded = {"seed": ("reset", self._seed), "needs_seed": True}
        return list(await _awaited(self._submit(jobs.start, arguments, convert, **seeded)))

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> tuple[Message, ToolCall]:
        """Make one of the policy's calls, and return the message that answers it."""
        if name not in (names := tool_names(self.row.tools)):
            return refusal("", f"there is no tool {name[:40]}, only {', '.join(names)}")
        if name in self.toolbox.functions:
            (code, pool), place = self.toolbox.functions[name]
            call = partial(self.toolbox.call, convert=as_content, seed=next(self._call_seeds))
            future = pool.submit(call(jobs.call_tool, code, (code.source, place, arguments)))
        else:
            future = self._submit(jobs.call_method, (name, arguments), as_content)
        try:
            content = await _awaited(future)
        except InstanceLost:
            raise
        except CallFailure as failure:
            return (
                refusal(name, str(failure)) if failure.kind == "invalid" else failed(name, failure)
            )
        return {"role": "tool", "name": name, "content": content}, ToolCall(name, "ok")

    async def answer(self, messages: Sequence[Message]) -> list[Message]:
        """Return the environment's answer to a reply without calls. None ends the episode."""
        if "on_reply" not in self.type.hooks:
            return []
        arguments = "on_reply", (list(map(dict, messages)),)
        return list(await _awaited(self._submit(jobs.call_hook, arguments, as_messages)))

    async def reward(self) -> float | None:
        """Return what the environment's `get_reward` gives for the episode, if it has that."""
        if "get_reward" not in self.type.hooks:
            return None
        future = self._submit(jobs.call_hook, ("get_reward", ()), validate_reward)
        reward: float | None = await _awaited(future)
        return reward

    def close(self) -> Future[None]:
        """Close the instance, once. The future ends with that, and a failure is only warned of."""
        closed = Future[None]()
        closed.set_running_or_notify_cancel()  # so that nothing withdraws the call

        def finish(closing: Future[Any]) -> None:
            if not closing.cancelled() and isinstance(failure := closing.exception(), CallFailure):
                console.warn(f"The close of {self.type.source} {failure.description}.")
            closed.set_result(None)

        if self._closing is None:
            self._closing = closed
            if "close" in self.type.hooks:
                self._submit(jobs.call_hook, ("close", ()), jobs.ignored).add_done_callback(finish)
            else:
                closed.set_result(None)
        return self._closing

    def _submit(
        self, job: Callable[..., Any], arguments: tuple[Any, ...], convert: Any, **options: Any
    ) -> Future[Any]:
        assert self.type.placed
        assert self.instance
        code, pool = self.type.placed
        call = self.toolbox.call(job, code, arguments, (self.instance,), convert)
        options.setdefault("seed", next(self._call_seeds))
        return pool.submit(replace(call, changes_instance=True, **options))


def row_arguments(row: ChatRow) -> dict[str, Any]:
    """Return a row as the keywords that a `reset` or an agent gets."""
    return {**row.columns, "prompt": row.prompt} | (media_columns(row.media) if row.media else {})


def seed_arguments(seed: int, index: int) -> dict[str, Any]:
    """Return the group's seed and the rollout's place in it, for a function that names them."""
    return {"seed": seed % 2**32, "rollout": index}


def refusal(name: str, problem: str) -> tuple[Message, ToolCall]:
    """Return the answer to a call that the policy got wrong, and its record."""
    return _error_message(name, problem), ToolCall(name, "invalid", problem[:_ERROR_CHARACTERS])


def failed(name: str, failure: CallFailure) -> tuple[Message, ToolCall]:
    """Return the answer to a call that the tool failed, and its record."""
    call = ToolCall(name, "failed", failure.description[:_ERROR_CHARACTERS])
    return _error_message(name, str(failure)), call


def _error_message(name: str, problem: str) -> Message:
    """Return a tool's message for an error, in the form that TRL gives it."""
    return {"role": "tool", "name": name or "unknown", "content": str({"error": problem})}


_awaited = partial(result_of, is_call=True)
