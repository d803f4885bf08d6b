"""A rollout while it is being generated."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.local.pages import Keys
from lever_grpo.engine.protocol import Reply, Request
from lever_grpo.models.vision.families import Positions
from lever_grpo.policies.language.packing import positions_after
from lever_grpo.rendering.tokens import Rendered, Tokens


class ExpandedPrompt(NamedTuple):
    """A prompt as the text model reads it. A token -n stands for row n - 1 of `features`."""

    tokens: Tokens
    keys: Keys
    positions: Positions
    features: Tensor | None  # on the host


@dataclass(eq=False)
class OpenRequest:
    """A request that has not been answered yet, with its sequences."""

    request: Request[Rendered]
    reply: Reply
    backend: Any  # which expands the prompt, if pages are to hold it
    sequences: list["Sequence"] = field(default_factory=list)

    @cached_property
    def prompt(self) -> ExpandedPrompt:
        """The expanded prompt. Its media are encoded only when its turn has come."""
        expanded = self.backend.expand([self.request.prompt])
        [tokens], [positions] = expanded.prompts, expanded.positions
        keys = tuple(x if x >= 0 else expanded.feature_keys[-1 - x] for x in tokens)
        features = None if expanded.features is None else expanded.features.cpu()
        return ExpandedPrompt(tokens, keys, positions, features)

    def unfinished(self) -> list["Sequence"]:
        """Return the sequences that still lack tokens."""
        return [sequence for sequence in self.sequences if not sequence.is_finished]


@dataclass(eq=False)
class Sequence:
    """One rollout of a request. While it runs, its pages hold all of its tokens but the newest."""

    owner: OpenRequest
    priority: tuple[int, int]  # when it is due, and when it arrived. The lowest goes first
    limit: int  # of its tokens
    temperature: float
    uniforms: np.ndarray | None = None  # [limit], in 0..1, that it samples with. None is greedy
    forced: Tokens = ()  # the tokens to score, in place of any that it would choose

    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    policy_log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    has_stopped: bool = False  # at an end token or a stop string

    pages: list[int] = field(default_factory=list)
    has_stale_pages: bool = False  # whether earlier weights have filled some

    @property
    def is_ahead(self) -> bool:
        """Whether it is sampled for a step of training, ahead of its use."""
        return self.priority[0] > 0

    @property
    def is_finished(self) -> bool:
        """Whether it has stopped, or reached its limit."""
        return self.has_stopped or len(self.tokens) == self.limit

    @property
    def length(self) -> int:
        """The number of tokens in its prompt and in what it has written."""
        return len(self.owner.prompt.tokens) + len(self.tokens)

    @property
    def newest_position(self) -> int:
        """The position of the latest token that it has written."""
        return max(self.owner.prompt.positions[-1]) + len(self.tokens)

    def positions(self) -> Positions:
        """Return the position of each of its tokens, with the prompt's."""
        positions = self.owner.prompt.positions
        return positions + positions_after(positions[-1], len(self.tokens))

    def keys(self) -> Keys:
        """Return what identifies each of its tokens in the pool."""
        return self.owner.prompt.keys + tuple(self.tokens)

    def restart(self) -> None:
        """Forget what it has written."""
        for written in (self.tokens, self.log_probs, self.policy_log_probs, self.versions):
            written.clear()

    def rollout(self) -> Rollout:
        """Return the finished sequence."""
        return Rollout(
            actions=tuple(self.tokens),
            truncated=not self.has_stopped,
            log_probs=tuple(self.log_probs),
            policy_log_probs=tuple(self.policy_log_probs),
            versions=tuple(self.versions),
        )
