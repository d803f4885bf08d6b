"""The settings of episodes: the tools, the environment, and their limits."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from lever_grpo.config import markers as mark
from lever_grpo.config.section import Section

Function = Annotated[str, Field(pattern=":")]  # FILE.py:NAME or MODULE:NAME
Factories = Function | Annotated[dict[str, Function], Field(min_length=1)]  # one, or named ones


class EnvironmentSettings(Section):
    """What answers the policy between its turns. Without tools or a factory, it has one turn."""

    tools: Annotated[list[Function], mark.FunctionName, mark.StillUsed]
    factory: Annotated[Factories | None, mark.FunctionName, mark.StillUsed]
    max_turns: PositiveInt
    max_observation_tokens: PositiveInt
    images: bool
    timeout: Annotated[PositiveFloat, mark.FreeOnResume]
    concurrency: Annotated[NonNegativeInt, mark.Incidental]

    @property
    def has_episodes(self) -> bool:
        """Whether a rollout may have several turns."""
        return bool(self.tools or self.factory)

    @property
    def added_prompt_tokens(self) -> int:
        """The most tokens that an environment's `reset` may add to a prompt."""
        return self.max_observation_tokens if self.factory else 0
