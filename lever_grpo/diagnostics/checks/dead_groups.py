"""The check for groups whose rewards are tied, which have no advantages and so teach nothing."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from scipy import stats

from lever_grpo.algorithm import is_live
from lever_grpo.config.schema import Config
from lever_grpo.diagnostics.evidence import Window
from lever_grpo.diagnostics.finding import Finding, Findings, Withdrawal
from lever_grpo.diagnostics.history import GroupSummary, share_correct
from lever_grpo.errors import UserError

_ONLINE = "online"  # the topic, which keeps these findings apart from those of stored groups
_BY_CHANCE = 0.05
# If 1% of groups were live, this many would all be tied less than once in a hundred runs.
_ENOUGH_TIED_GROUPS = math.ceil(math.log(0.01) / math.log(1 - 0.01))
_WRONG, _RIGHT, _SAME, _MIXED = "all wrong", "all right", "identical samples", "partly right"
_TOO_HARD_ACTIONS = {
    "selector": "Check the reader's prompt and answer parsing, or give wrong answers a signal: "
    "reward=hard_plus_gtprob_plus_rel",
    "language": "Read the outputs in predictions/ against the reward function. Then add a term for "
    "partial credit, teach the form with sft.max_steps=100, or raise sampling.max_new_tokens.",
}
_ACTIONS = {
    _RIGHT: "Train on harder rows, or replace tied groups with grpo.resample_rounds=2.",
    _SAME: "Raise sampling.temperature, or set grpo.entropy_coef=0.01.",
    _MIXED: "The reward pays the same for right and wrong. Check its function and its weights.",
}


def dead_groups(window: Window) -> Findings:
    """Report that too few groups have rewards that differ, or that the reward is a constant.

    Ties that come from a solved task are not reported, unless they leave stored groups useless.
    """
    tied = [group for group in window.groups if group.scored and not group.live]
    if window.can_warn and not window.task.teacher:  # whose every token has an advantage
        yield from (_check_stored if window.stored else _check_online)(window, tied)


def _check_stored(window: Window, tied: Sequence[GroupSummary]) -> Findings:
    """Judge the stored groups, which are all that offline training will ever get."""
    settings, live = window.config.doctor, sum(group.live for group in window.groups)
    if not tied or live >= settings.live_warn * (live + len(tied)):
        return
    has_all = window.task.stored_share == 1  # a dry run has only a part of them
    hopeless = live < settings.live_stop * len(window.groups) if has_all else not live
    at_top = _are_at_top(tied, window)
    if hopeless or not (at_top and share_correct(tied) >= settings.solved):
        yield _too_few_live(window, live, tied, stops=hopeless and not at_top and window.can_stop)


def _check_online(window: Window, tied: Sequence[GroupSummary]) -> Findings:
    """Judge the latest groups. A few live ones are enough to learn from, so a stop needs none."""
    settings, live = window.config.doctor, sum(group.live for group in window.groups)
    count, never_live = live + len(tied), window.history.tied_from_start or 0
    if never_live >= settings.window and _junk_is_correct(window):
        yield _constant_reward(window, tied)
    elif share_correct(window.groups) >= settings.solved or (
        _has_learned(window) and not never_live
    ):
        yield Withdrawal(
            "dead_groups", "The ties now come from what the policy has solved.", _ONLINE
        )
    elif never_live >= _ENOUGH_TIED_GROUPS and not _may_learn_from_ties(window.config):
        finding = _too_few_live(window, live, tied, stops=True)
        evidence = f"None of the run's {never_live:,} groups has had rewards that differ."
        yield replace(finding, evidence=f"{evidence} Under 1% ever will.")
    elif stats.binom.cdf(live, count, settings.live_warn) < _BY_CHANCE:
        yield _too_few_live(window, live, tied, stops=False)
    elif window.is_full and live >= settings.live_warn * count:
        yield Withdrawal("dead_groups", f"{live} of {window} have rewards that differ.", _ONLINE)


def _may_learn_from_ties(config: Config) -> bool:
    """Say whether a group whose rewards are equal may have a gradient all the same."""
    return bool(config.grpo.entropy_coef or config.loss.is_own or config.advantage.is_own)


def _too_few_live(window: Window, live: int, tied: Sequence[GroupSummary], stops: bool) -> Finding:
    """Build the finding that counts the ties by kind, with advice for the commonest kind."""
    groups, kinds = window.groups, Counter(map(_tie_kind, tied))
    share, commonest = live / len(groups), kinds.most_common(1)[0][0]
    by_kind = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    correct = sum(group.correct for group in groups)
    scored = sum(group.scored for group in groups)
    outlook = "The run may still learn from the live ones, but slowly."
    outlook = "No learning rate or advantage mode can fix this." if stops else outlook
    return Finding(
        "dead_groups",
        "stop" if stops else "warn",
        f"Only {live:,} of {window} ({share:.1%}) have rewards that differ, so {1 - share:.1%} "
        "teach nothing.",
        f"The ties: {by_kind}. {correct:,} of {scored:,} samples are correct. {outlook}",
        _ACTIONS.get(commonest) or _TOO_HARD_ACTIONS[window.config.task],
        topic="" if window.stored else _ONLINE,
    )


def _constant_reward(window: Window, tied: Sequence[GroupSummary]) -> Finding:
    """Build the finding for a reward that does not depend on the completion."""
    return Finding(
        "dead_groups",
        "stop",
        f"Every sample of {window} has the reward {tied[0].reward:g}, and so does nonsense.",
        "The reward does not depend on the completion.",
        "Check that the reward function reads `completions`, and not the prompt or the target.",
    )


def _tie_kind(group: GroupSummary) -> str:
    """Say why a group is tied: identical samples, or all right, partly right or all wrong."""
    if group.identical and group.correct < group.scored:
        return _SAME
    return _RIGHT if group.correct == group.scored else _MIXED if group.correct else _WRONG


def _are_at_top(tied: Sequence[GroupSummary], window: Window) -> bool:
    """Return whether `doctor.solved` of the tied groups have nothing but correct rollouts."""
    solved = sum(group.correct == group.scored for group in tied)
    return solved >= window.config.doctor.solved * len(tied)


def _has_learned(window: Window) -> bool:
    """Return whether most groups have risen to the best reward ever seen, from a lower start."""

    def has_risen(group: GroupSummary) -> bool:
        best, first = window.history.rewards[group.task][1], window.history.first.get(group.task)
        return is_live([first, best]) and not is_live([group.reward, best])

    scored = [group for group in window.groups if group.scored]
    return sum(map(has_risen, scored)) > window.config.doctor.poor * len(scored)


def _junk_is_correct(window: Window) -> bool:
    """Return whether the reward has never varied, and calls junk rollouts correct too.

    A reward that has only ever had its top value means a solved task, or a broken reward.
    """
    history, task = window.history, window.task
    if any(map(is_live, history.rewards.values())) or share_correct(window.groups) < 1:
        return False
    if not (junk := task.junk_rollouts(example := task.train[0])):
        return False
    try:
        [results] = task.compute_rewards([example], [junk])
    except UserError:
        return False
    return all(result.correct for result in results)
