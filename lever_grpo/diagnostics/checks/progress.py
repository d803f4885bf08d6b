"""Checks of a stage by its validations: that it changes nothing, or makes things worse."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from lever_grpo.config.selector import SelectorConfig
from lever_grpo.core.estimates import paired_gain, scores_of
from lever_grpo.diagnostics.evidence import Validation
from lever_grpo.diagnostics.finding import Finding, Findings, Withdrawal
from lever_grpo.diagnostics.history import Peak
from lever_grpo.runs.context import RunContext

_MIN_STEPS, _MIN_CHANGED, _SOLVED_ACCURACY = 20, 0.01, 0.95
_STEPS_AVERAGED = 20  # at most, in comparing training at two points
# Each is a finding's cause and action.
_SMALL_STEPS = (
    "The steps are too small or too few to change a decision.",
    "Try ten times the learning rate.",
)
_FROZEN = (
    "What still trains can do little more than reweigh similar candidates, at any learning rate.",
    "Set selector.freeze_backbone=false.",
)
_NO_STEPS = ("No step has changed a weight.", "Look at groups/live: tied groups give no gradient.")


def frozen_backbone(context: RunContext, validation: Validation) -> Findings:
    """Report that GRPO has ended without a gain, while a selector's projections were frozen."""
    if not _has_frozen_backbone(context, validation) or validation.step < validation.steps:
        return
    gain = paired_gain(scores_of(validation.best, "reward"), scores_of(validation.start, "reward"))
    if gain.low <= 0 and validation.metrics["accuracy"] < _SOLVED_ACCURACY:
        yield Finding(
            "frozen_backbone",
            "warn",
            f"With the projections frozen, validation reward has changed by {gain.mean:+.3g}, "
            "which is within noise.",
            *_FROZEN,
        )


def _has_frozen_backbone(context: RunContext, validation: Validation) -> bool:
    config = context.config
    is_frozen = isinstance(config, SelectorConfig) and config.selector.freeze_backbone
    return is_frozen and validation.stage == "grpo"


def policy_static(context: RunContext, validation: Validation) -> Findings:
    """Report that a stage has changed hardly any validation output, with room left to gain."""
    changed, accuracy = validation.metrics["outputs_changed"], validation.metrics["accuracy"]
    made, planned = (step - validation.first_step for step in (validation.step, validation.steps))
    if changed >= _MIN_CHANGED:
        yield Withdrawal("policy_static", f"{changed:.0%} of the outputs have changed by now.")
    elif made >= min(_MIN_STEPS, planned) and accuracy < _SOLVED_ACCURACY:
        moved = validation.metrics["weights_moved"]
        diagnosis = _FROZEN if _has_frozen_backbone(context, validation) else _SMALL_STEPS
        yield Finding(
            "policy_static",
            "warn",
            f"After {made} steps, {changed:.1%} of {len(validation.latest)} greedy "
            f"validation outputs have changed. The weights have moved by {moved:.2g}.",
            *(diagnosis if moved else _NO_STEPS),
        )


def highest_reward(validation: Validation, earlier: Peak | None) -> Peak:
    """Return the stage's validation with the highest mean reward so far, the latest of equals."""
    known: Mapping[int, Mapping[int, float]] = {
        **dict([earlier] if earlier else []),
        validation.first_step: scores_of(validation.start, "reward"),
        validation.best_step: scores_of(validation.best, "reward"),
        validation.step: scores_of(validation.latest, "reward"),
    }
    step = max(known, key=lambda step: (fmean(known[step].values()), step))
    return step, dict(known[step])


def validation_fell(validation: Validation, peak: Peak, progress: Sequence[float]) -> Findings:
    """Report that validation reward has fallen from its peak by more than noise.

    That is overfitting if training has improved meanwhile, and otherwise a collapse. `progress` has
    a training score for each step, in which higher is better.
    """
    peak_step, peak_rewards = peak
    rewards = scores_of(validation.latest, "reward")
    if (change := paired_gain(rewards, peak_rewards)).high >= 0:
        for code in ("overfitting", "collapse"):
            yield Withdrawal(code, "Validation reward is within noise of its best again.")
    # The peak is the luckiest of all validations so far, so a fall has to be that much clearer.
    if paired_gain(rewards, peak_rewards, 1 - 0.05 / validation.count).high >= 0:
        return
    fall = (
        f"Validation reward has fallen by {-change.mean:.3g} "
        f"(95% interval {-change.high:.2g} to {-change.low:.2g}) "
        f"since step {peak_step}, when it was {fmean(peak_rewards.values()):.3g}"
    )
    kept = f"The run keeps the weights of step {validation.best_step}"
    if validation.best_step != peak_step:
        kept += f", by checkpoint.metric; checkpoint.metric=reward would keep step {peak_step}"
    if (improvement := _improvement_since(peak_step - validation.first_step, progress)) > 0:
        yield Withdrawal("collapse", "Training has improved, so this is overfitting.")
        yield Finding(
            "overfitting",
            "warn",
            f"{fall}, while training has improved by {improvement:.3g}.",
            "The policy is learning what holds for its training rows alone.",
            f"{kept}. To get further, add data, or lower the learning rate.",
        )
    else:
        yield Withdrawal("overfitting", "Training has stopped improving too: this is a collapse.")
        yield Finding(
            "collapse",
            "warn",
            f"{fall}, and training has not improved either.",
            "The updates are undoing what the policy could do, as too high a learning rate does.",
            f"Go back to step {peak_step}. {kept}. Start from them with init_from=THIS_RUN, and a "
            "lower learning rate or a higher kl.beta.",
        )


def _improvement_since(step: int, progress: Sequence[float]) -> float:
    """Return how far the latest training scores are above those from around an earlier step."""
    count = min(max((len(progress) - step) // 3, 1), _STEPS_AVERAGED)
    # The scores up to the step that follows it come from weights that had not yet gone wrong.
    then = progress[max(step + 1 - count, 0) : step + 1]
    return fmean(progress[-count:]) - fmean(then) if then else 0
