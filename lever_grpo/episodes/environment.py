"""One episode's side of the user's code: its environment's instance, and the tools it may call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from lever_grpo.config.functions import accepted_arguments, signature_of
from lever_grpo.core.episodes import ToolCall
from lever_grpo.data.chat.conversations import ChatRow, Message
from lever_grpo.data.chat.tools import tool_names
from lever_grpo.data.media import media_columns
from lever_grpo.episodes.observations import as_content, as_messages
from lever_grpo.episodes.rewards.functions import validate_reward
from lever_grpo.episodes.toolbox import Toolbox
from lever_grpo.runtime import console
from lever_grpo.workers.worker import CallFailure, Worker

_ERROR_CHARACTERS = 200  # of those that the doctor keeps


class Environment:
    """The tools and the environment of one episode. Its hooks raise `CallFailure`."""

    def __init__(self, toolbox: Toolbox, row: ChatRow) -> None:
        self.toolbox, self.row, self.type = toolbox, row, toolbox.factory_of(row)
        self.instance: Any = None
        self._worker = Worker(toolbox.settings)
        self._is_open = True

    @property
    def resets_async(self) -> bool:
        """Whether the instance's `reset` is a coroutine function."""
        return self.instance is not None and inspect.iscoroutinefunction(self.instance.reset)

    def create(self) -> None:
        """Make the instance, if there is a factory."""
        if self.type.factory:
            self.instance = self._worker.call(self.type.factory)

    def reset(self, seed: int, rollout: int) -> list[Message]:
        """Call `reset` with the row, and return what it adds to the prompt.

        It gets the group's seed and the rollout's index in its group only if it names them.
        """
        if self.instance is None:
            return []
        row, signature = self.row, signature_of(self.instance.reset)
        offered: dict[str, Any] = {"seed": seed % 2**32, "rollout": rollout}
        arguments = {name: offered[name] for name in offered if name in signature.parameters}
        arguments |= deepcopy({**row.columns, "prompt": row.prompt})
        arguments |= media_columns(row.media) if row.media else {}
        reset = partial(self.instance.reset, **accepted_arguments(signature, arguments))
        return list(self._call(reset, partial(as_messages, is_prompt=True)))

    def call_tool(self, name: str, arguments: Mapping[str, Any]) -> tuple[Message, ToolCall]:
        """Make one of the policy's calls, and return the message that answers it."""
        if name not in (names := tool_names(self.row.tools)):
            return refusal("", f"there is no tool {name[:40]}, only {', '.join(names)}")
        function = self.toolbox.functions.get(name) or getattr(self.instance, name)
        try:
            signature_of(function).bind(**arguments)
        except TypeError as error:
            return refusal(name, str(error))
        try:
            content = self._call(partial(function, **deepcopy(arguments)), as_content)
        except CallFailure as failure:
            return failed(name, failure)
        return {"role": "tool", "name": name, "content": content}, ToolCall(name, "ok")

    def answer(self, messages: Sequence[Message]) -> list[Message]:
        """Return the environment's answer to a reply without calls. None ends the episode."""
        if not self.type.answers_replies:
            return []
        copies = [dict(message) for message in messages]
        return list(self._call(partial(self.instance.on_reply, copies), as_messages))

    def reward(self) -> float | None:
        """Return what the environment's `get_reward` gives for the episode."""
        reward: float | None = self._call(self.instance.get_reward, validate_reward)
        return reward

    def close(self) -> None:
        """Close the instance, if it has been made and is still open, and end its thread."""
        was_open, self._is_open = self._is_open, False
        try:
            if was_open and self.type.closes and self.instance is not None:
                self._worker.call(self.instance.close)
        except CallFailure as failure:
            console.warn(f"The close of {self.type.source} {failure.description}.")
        finally:
            self._worker.stop()

    def _call(self, function: Callable[[], Any], convert: Callable[[Any], Any]) -> Any:
        returned = self._worker.call(function)
        try:
            return convert(returned)
        except Exception as error:  # even `str` runs the user's code
            problem = f"returned a {type(returned).__name__} that can't be used: {error}"
            raise CallFailure(problem, problem) from None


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
