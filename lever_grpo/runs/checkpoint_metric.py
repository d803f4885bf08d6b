"""The validation metric that chooses a stage's weights, and which way it is better."""

from collections.abc import Mapping
from typing import Any

from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.schema import Config
from lever_grpo.core.directions import direction_of, merit
from lever_grpo.errors import UserError


def checkpoint_score(config: Config, metrics: Mapping[str, float]) -> float:
    """Return `checkpoint.metric` with the sign that makes more of it better.

    Refuses a metric that is not among these, or whose direction is not known.
    """
    name, mode = config.checkpoint.metric, config.checkpoint.mode
    if name == "last":
        return 0  # so that all validations tie, and the latest wins
    if name not in metrics:
        hint = " A score at K needs eval.samples=K." * ("@" in name)
        hint += " The set has to be one of data.val's." * name.startswith("set/")
        raise UserError(
            f"checkpoint.metric={name} is not one of: {', '.join(metrics)}, last.{hint}"
        )
    functions: tuple[Any, ...] = ()
    if isinstance(config, LanguageConfig):
        functions = config.reward.functions, config.reward.weights
    direction = direction_of(name, *functions) if mode == "auto" else mode
    if direction is None:
        raise UserError(
            f"Say which way checkpoint.metric={name} is better: checkpoint.mode=max or min."
        )
    return merit(metrics[name], direction)
