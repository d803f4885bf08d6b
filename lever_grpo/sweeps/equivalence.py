"""Finding the arms of a sweep that would train identically, so that only one of them runs."""

from typing import Any

from lever_grpo.config.algorithm import AdaptiveKL, NoKL
from lever_grpo.config.keys import flatten, is_within
from lever_grpo.config.markers import Skipped, Unused, unused_settings
from lever_grpo.config.schema import Config
from lever_grpo.config.selector import SelectorConfig

_ON_POLICY = (
    "every update is on-policy, so every ratio is 1. They would differ with "
    "grpo.updates_per_rollout=2 or more"
)
_NO_KL = "the KL term has no weight. They would differ with kl.beta above 0"
_SAME_LENGTH = "all selections have one length. They would differ for a language model"
_LABELS = ("sweep", "method")


def inert_settings(config: Config) -> dict[str, str]:
    """Return the reason for each key or section whose value changes no gradient of this run."""
    reasons = unused_settings(config, Unused) | unused_settings(config, Skipped)
    grpo, loss = config.grpo, config.loss
    if grpo.skipped:
        return reasons
    if loss.is_own:  # which may read anything
        return reasons
    if grpo.mode == "online" and grpo.updates_per_rollout == 1:
        reasons["clip"] = _ON_POLICY
        if (loss.max_ratio or 1) >= 1:  # at a ratio of 1, the built-in losses have one gradient
            reasons["loss"] = _ON_POLICY
        # A sequence's ratio spreads one weight over its tokens, so theirs must all be equal.
        is_processed = getattr(config.sampling, "changes_probabilities", False)
        is_corrected = (
            not config.sampler.runs_policy or config.sampler.max_staleness or is_processed
        )
        has_token_weights = config.advantage.is_own or is_corrected
        if config.task == "language" and not has_token_weights:
            reasons["grpo.ratio"] = _ON_POLICY
    if isinstance(config.kl, NoKL) or not (config.kl.beta or isinstance(config.kl, AdaptiveKL)):
        reasons |= dict.fromkeys(("kl", "grpo.kl_bias_correction"), _NO_KL)
    has_one_length = isinstance(config, SelectorConfig) and config.data.rollouts is None
    if has_one_length and grpo.reduction != "sequence_sum":
        reasons["grpo.reduction"] = _SAME_LENGTH
    return reasons


def effective_settings(config: Config) -> dict[str, Any]:
    """Return the settings by dotted key, without those that are inert or only name the run."""
    left_out = [*inert_settings(config), *_LABELS]
    settings = flatten(config.model_dump(mode="json"))
    return {key: value for key, value in settings.items() if not is_within(key, left_out)}
