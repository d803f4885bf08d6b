"""Deciding where each piece of a run's code is called: in a worker, or in the trainer."""

import os
from collections.abc import Collection
from typing import Any, Literal

from lever_grpo.config import objects
from lever_grpo.config.language import LanguageConfig
from lever_grpo.errors import UserError
from lever_grpo.workers.calls import Call, CallFailure
from lever_grpo.workers.in_trainer import Inline, Threads
from lever_grpo.workers.pool import ProcessPool

Pool = ProcessPool | Inline
Role = Literal["reward", "tool", "environment", "agent"]
_USUAL_CONCURRENCY = 64


class Workers:
    """A run's pools. `in_trainer` names the rewards that need environments, and can't leave it."""

    def __init__(self, config: LanguageConfig, in_trainer: Collection[str] = ()) -> None:
        self.isolation = config.execution.isolation
        self._given = objects.given_sources()
        chosen = config.environment.concurrency
        at_once = _USUAL_CONCURRENCY if chosen is None else max(chosen, 1)
        if config.environment.agent:
            _keep_agents_local()
        self._processes = {
            "reward": ProcessPool(config.reward.workers),
            "tool": ProcessPool(at_once, at_once),
            "environment": ProcessPool(at_once, at_once),
            "agent": ProcessPool(1),
        }
        self._for_episodes = Threads(chosen) if chosen else Inline()
        self.keeps_groups_together = False  # whether a reward needs a group's environments
        # Environments and the rewards that may read them have to be in one place.
        factories = config.environment.factories.values()
        own_rewards = [source for source in config.reward.functions if _is_users(source)]
        is_tied = in_trainer or not all(map(self._isolates, [*factories, *own_rewards]))
        self.has_environments = bool(factories)
        self._keeps_environments = bool(is_tied)
        if factories and in_trainer and self.isolation == "process":
            raise UserError(
                f"The reward {min(in_trainer)} runs in the trainer and reads the environments, so "
                "execution.isolation=process can't be had."
            )

    def pool_for(self, role: Role, source: str) -> Pool:
        """Return the pool that calls the code with this name."""
        if self._isolates(source) and not (role == "environment" and self._keeps_environments):
            return self._processes[role]
        return self._for_episodes if role in ("tool", "environment") else Inline()

    def pool_beside_environments(self, source: str) -> Pool:
        """Return the pool of a reward that reads a group's environments, which then share one."""
        pool = self.pool_for("environment", source)
        self.keeps_groups_together |= isinstance(pool, ProcessPool)
        return pool if isinstance(pool, ProcessPool) else Inline()

    def close(self) -> None:
        """End all worker processes, with their children."""
        for pool in self._processes.values():
            pool.close()

    def _isolates(self, source: str) -> bool:
        if self.isolation == "auto":  # a closure may write to a notebook's variables
            return _is_users(source) and source not in self._given
        return self.isolation == "process" and ":" in source and not source.startswith("hf:")


def ask(pool: Pool, call: Call, subject: str) -> Any:
    """Return the result of a call that a run can't start without, or raise `UserError`."""
    try:
        return pool.submit(call).result()
    except CallFailure as failure:
        raise UserError(f"{subject} {failure.description}.{failure.trace}") from failure.__cause__


def _keep_agents_local() -> None:
    """Keep an agent's requests from going to a proxy, and its traces from going to OpenAI."""
    excluded = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if excluded != "*" and "127.0.0.1" not in excluded:
        os.environ["no_proxy"] = f"127.0.0.1,{excluded}".rstrip(",")
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")


def _is_users(source: str) -> bool:
    return ":" in source and not source.startswith(("hf:", "lever_grpo."))
