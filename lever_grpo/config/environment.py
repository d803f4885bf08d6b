"""The settings of episodes: the tools, the environment, and their limits."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lever_grpo.config import markers as mark
from lever_grpo.config.section import Section

Function = Annotated[str, Field(pattern=":")]  # FILE.py:NAME or MODULE:NAME
Factories = Function | Annotated[dict[str, Function], Field(min_length=1)]  # one, or named ones


class EnvironmentSettings(Section):
    """What answers the policy between its turns. Without any of it, a rollout has one turn."""

    tools: Annotated[list[Function], mark.FunctionName, mark.StillUsed]
    factory: Annotated[Factories | None, mark.FunctionName, mark.StillUsed]
    agent: Annotated[Function | None, mark.FunctionName, mark.StillUsed]
    max_turns: PositiveInt
    max_observation_tokens: PositiveInt
    images: bool
    timeout: Annotated[PositiveFloat, mark.FreeOnResume]
    concurrency: Annotated[NonNegativeInt | None, mark.Incidental]

    @property
    def has_episodes(self) -> bool:
        """Whether a rollout may have several turns."""
        return bool(self.tools or self.poses_problems)

    @property
    def poses_problems(self) -> bool:
        """Whether the user's code may write the prompt, so that a run needs no rows."""
        return bool(self.factory or self.agent)

    @property
    def factories(self) -> dict[str | None, str]:
        """The environments' factories, by the name that rows give. A single one is under None."""
        if isinstance(self.factory, dict):
            return {**self.factory}  # type: ignore[dict-item]
        return {None: self.factory} if self.factory else {}

    @property
    def added_prompt_tokens(self) -> int:
        """The most tokens that an environment's `reset` or an agent may add to a prompt."""
        return self.max_observation_tokens if self.poses_problems else 0

    @model_validator(mode="after")
    def _check_agent_is_alone(self) -> Self:
        if self.agent and (self.tools or self.factory):
            raise ValueError("an agent calls its own tools, so it excludes tools and factory")
        return self
