"""The validation metric that chooses a stage's weights, and which way it is better."""

import re
from collections.abc import Mapping

from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.schema import Config
from lever_grpo.episodes.rewards.combined import reward_name
from lever_grpo.errors import UserError

# Each matches the end of a built-in metric's name, after any task's or set's prefix.
_HIGHER = r"\w*reward|accuracy|probability|\w+@\d+|[gc]IoU\w*|in_confusion|examples|terms/.+"
_LOWER = "truncated|unscored|unparsed|failed_calls|cut_observations|in_object"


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
    if mode != "auto":
        return metrics[name] if mode == "max" else -metrics[name]
    if re.fullmatch("bbq/.*/bias", name):
        return -abs(metrics[name])
    if re.fullmatch(f"(.*/)?({_HIGHER})", name):
        return -metrics[name] if name.endswith(_penalties(config)) else metrics[name]
    if re.fullmatch(f"(.*/)?({_LOWER})", name):
        return -metrics[name]
    raise UserError(
        f"Say which way checkpoint.metric={name} is better: checkpoint.mode=max or min."
    )


def _penalties(config: Config) -> tuple[str, ...]:
    """Return the metrics of the reward terms whose weight is negative."""
    if not isinstance(config, LanguageConfig):
        return ()
    pairs = zip(config.reward.functions, config.reward.weights or (), strict=False)
    return tuple(f"terms/{reward_name(source)}" for source, weight in pairs if weight < 0)
