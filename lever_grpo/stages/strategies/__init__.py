"""How a run's ranks share the policy and its optimiser. `trainer.strategy` chooses."""

from typing import Any

from lever_grpo.config.schema import Config
from lever_grpo.policies.protocol import Policy
from lever_grpo.stages.strategies.replicas import Replicas


def spread(policy: Policy[Any], config: Config) -> Replicas:
    """Take charge of the policy's weights. The sharding libraries are slow to import."""
    match config.trainer.strategy:
        case "fsdp":
            from lever_grpo.stages.strategies.fsdp import Fsdp

            return Fsdp(policy, config)
        case "deepspeed":
            from lever_grpo.stages.strategies.zero import Zero

            return Zero(policy, config)
    return Replicas(policy, config)
