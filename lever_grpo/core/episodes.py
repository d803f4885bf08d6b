"""What happened in an episode of several turns, beside its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class ToolCall(NamedTuple):
    """How one call went. A call is `invalid` by the policy's fault, and `failed` by the tool's."""

    name: str  # "" if the call could not be parsed, or names no tool
    outcome: Literal["ok", "failed", "invalid"]
    error: str = ""


@dataclass(frozen=True)
class Episode:
    """An episode as messages, with its tool calls and what its environment made of it."""

    prompt: Sequence[Mapping[str, Any]]  # with what the environment added to it
    messages: Sequence[Mapping[str, Any]]  # after the prompt; the last is the policy's
    first_observation: str = ""  # the text that the environment added to the prompt
    observations: Sequence[range] = ()  # the later ones, as indices into the rollout's actions
    calls: Sequence[ToolCall] = ()
    cut_observations: int = 0  # those that were over `environment.max_observation_tokens`
    reward: float | None = None  # from the environment's `get_reward`
    is_broken: bool = False  # whether the environment raised an error, so that no reward counts
    environment: Any = field(default=None, repr=False)  # the user's instance, on its own rank

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"environment": None}

    def counts(self) -> dict[str, float]:
        """Return the numbers of the policy's turns, of its calls, and of what went wrong."""
        return {
            "turns": len(self.observations) + 1,
            "calls": len(self.calls),
            "failed_calls": sum(call.outcome != "ok" for call in self.calls),
            "cut_observations": self.cut_observations,
        }
