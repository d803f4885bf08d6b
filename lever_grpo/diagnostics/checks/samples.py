"""Checks for rollouts that are too short, too long, all alike or ever more random."""

from collections.abc import Sequence
from statistics import fmean, median

from lever_grpo.diagnostics.evidence import Window
from lever_grpo.diagnostics.finding import Finding, Findings, Withdrawal
from lever_grpo.diagnostics.history import share_correct
from lever_grpo.runs.context import RunContext

_ONE_TOKEN_AND_AN_END = 2
_SHORT = 0.25  # of the targets' length
_ROOMY = 8  # a lower limit says that short answers are meant
_NEARLY_ALL = 0.9
ENTROPY_STEPS = 3  # that are averaged, at the start and at the end
_ENTROPY_FACTOR, _ENTROPY_RISE = 1.5, 1.0  # a rise has to pass both; the second is in nats


def short_completions(window: Window) -> Findings:
    """Report mostly wrong completions that are far shorter than the targets, or nearly empty."""
    if window.is_full and not _is_poor(window):
        yield Withdrawal("short_completions", "Most completions are correct by now.")
    if not window.can_warn or not _is_poor(window):
        return
    length, limit = median(group.length for group in window.groups), window.policy.max_actions
    target = window.task.target_length
    bare = length <= _ONE_TOKEN_AND_AN_END and (target >= 2 * length if target else limit >= _ROOMY)
    if bare or length < _SHORT * min(target or 0, limit):
        expected = f"The task's targets have {target:g}" if target else f"The limit is {limit}"
        yield Finding(
            "short_completions",
            "warn",
            f"Completions in {window} have {length:.1f} tokens, the end token included, and "
            f"{share_correct(window.groups):.0%} are correct. {expected}.",
            "A penalty or a stop string ends them early, the template closes the turn, or the "
            "reward pays for brevity.",
            "Try sampling.presence_penalty=0 sampling.frequency_penalty=0, or hold the end back "
            "with sampling.min_new_tokens.",
        )


def truncated(window: Window) -> Findings:
    """Report that more than `doctor.truncated` of the rollouts were cut off at the length limit."""
    cut = sum(group.truncated for group in window.groups)
    samples = sum(group.size for group in window.groups)
    if window.can_warn and cut > window.config.doctor.truncated * samples:
        masked = "They are masked, so they teach nothing. " * window.config.grpo.mask_truncated
        has_turns = window.runner.has_turns
        yield Finding(
            "truncated",
            "warn",
            f"{cut:,} of the {samples:,} samples in {window} were cut off at "
            f"{window.policy.max_actions} tokens{', or at their last turn' * has_turns}.",
            f"{masked}The reward sees unfinished answers, so a gain may be brevity and no more.",
            "Raise environment.max_turns, or sampling.max_new_tokens, which counts observations."
            if has_turns
            else "Raise sampling.max_new_tokens, or end the answers with sampling.stop.",
        )


def targets_too_long(context: RunContext) -> Findings:
    """Report that the task's median target is longer than sampling allows."""
    target, limit = context.task.target_length, context.policy.max_actions
    if target and target > limit:
        yield Finding(
            "truncated",
            "warn",
            f"The task's median target has {target:g} tokens, and sampling ends at {limit}.",
            "An answer like them would be cut off.",
            "Raise sampling.max_new_tokens.",
            topic="targets",
        )


def entropy_collapse(window: Window) -> Findings:
    """Report that nearly every group's rollouts are identical, while few of them are correct."""
    identical = fmean(group.identical for group in window.groups)
    if window.is_full and not _is_poor(window):
        yield Withdrawal("entropy_collapse", "Most samples are correct by now.")
    elif window.can_warn and identical >= _NEARLY_ALL and _is_poor(window):
        entropy = window.history.entropy
        measured = "" if entropy is None else f" The entropy is {entropy:.2g} for each action."
        yield Finding(
            "entropy_collapse",
            "warn",
            f"In {identical:.0%} of {window} all samples are the same, while only "
            f"{share_correct(window.groups):.0%} are correct.{measured}",
            "The policy has stopped exploring, so it can't find anything better.",
            "Raise sampling.temperature or grpo.entropy_coef, or lower the learning rate of the "
            "stage that made it so.",
        )


def entropy_rising(context: RunContext, entropies: Sequence[float]) -> Findings:
    """Report that the entropy is far above that of GRPO's first steps."""
    if len(entropies) < 2 * ENTROPY_STEPS:
        return
    first, latest = fmean(entropies[:ENTROPY_STEPS]), fmean(entropies[-ENTROPY_STEPS:])
    if latest < first + _ENTROPY_RISE / 2:
        yield Withdrawal("entropy_rising", f"The entropy is back at {latest:.2g}.")
    elif latest > max(_ENTROPY_FACTOR * first, first + _ENTROPY_RISE):
        bonus = context.config.grpo.entropy_coef
        cause = "The entropy bonus outweighs the reward" if bonus else "The updates are too large"
        yield Finding(
            "entropy_rising",
            "warn",
            f"The entropy has risen from {first:.2g} to {latest:.2g} for each action.",
            f"{cause}, so the samples are turning into noise, which greedy scores hide at first.",
            "Set grpo.entropy_coef=0." if bonus else "Lower grpo.lr, or raise kl.beta.",
        )


def _is_poor(window: Window) -> bool:
    """Return whether less than `doctor.poor` of the window's scored rollouts are correct."""
    return share_correct(window.groups) < window.config.doctor.poor
