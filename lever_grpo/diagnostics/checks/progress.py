"""What validation says of a stage: that it changes nothing, or changes things for the worse."""

from collections.abc import Sequence
from statistics import fmean

from lever_grpo.core.estimates import paired_gain, scores_of
from lever_grpo.diagnostics.evidence import Validation
from lever_grpo.diagnostics.finding import Finding, Findings

_FAIR_CHANCE = 20  # steps
_HARDLY_ANY, _NOTHING_TO_GAIN = 0.01, 0.95
_SMALL_STEPS = (
    "The steps are too small or too few to change a decision.",
    "Try ten times the learning rate.",
)
_NO_STEPS = ("No step has changed a weight.", "Look at groups/live: tied groups give no gradient.")


def policy_static(seen: Validation) -> Findings:
    changed, accuracy = seen.metrics["outputs_changed"], seen.metrics["accuracy"]
    had_time = seen.step >= min(_FAIR_CHANCE, seen.steps)
    if had_time and changed < _HARDLY_ANY and accuracy < _NOTHING_TO_GAIN:
        moved = seen.metrics["weights_moved"]
        yield Finding(
            "policy_static",
            "warn",
            f"After {seen.step} steps, {changed:.1%} of {len(seen.latest)} greedy validation "
            f"outputs have changed. The weights have moved by {moved:.2g}.",
            *(_SMALL_STEPS if moved else _NO_STEPS),
        )


def overfitting(seen: Validation, progress: Sequence[float]) -> Findings:
    third = len(progress) // 3
    if not third or seen.best_step == seen.step:
        return
    early, late = fmean(progress[:third]), fmean(progress[-third:])
    change = paired_gain(scores_of(seen.latest, "reward"), scores_of(seen.best, "reward"))
    if late > early and change.high < 0:
        yield Finding(
            "overfitting",
            "warn",
            f"Validation reward has fallen by {-change.mean:.3g} since step {seen.best_step} (95% "
            f"interval {-change.high:.2g} to {-change.low:.2g}), while training improved by "
            f"{late - early:.3g} from its first third to its last.",
            "The policy is learning what holds for its training rows alone.",
            "The best weights are kept. To get further, add data, or lower the learning rate.",
        )
