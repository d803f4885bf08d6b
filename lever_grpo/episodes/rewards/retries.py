"""What follows a reward function's failure: more tries, and then a skipped group or an error."""

import time

from lever_grpo.config.language import Functions
from lever_grpo.episodes.rewards.batch import RewardBatch
from lever_grpo.episodes.rewards.functions import (
    RewardFailure,
    RewardFunction,
    RewardTimeout,
    Scores,
    Skipped,
)
from lever_grpo.errors import UserError
from lever_grpo.runtime.recurring_warning import RecurringWarning

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds before a retry; it doubles
_ENOUGH_FAILURES = 4  # groups in a row, to show that the function fails whatever it is given
_SKIP = "reward.on_error=skip leaves such a group unscored."


class RetriedFunction:
    """A reward function under `reward.retries` and `reward.on_error`."""

    def __init__(self, function: RewardFunction, settings: Functions) -> None:
        self.function, self.settings = function, settings
        self._subject = f"The reward function {function.name}"
        self._warn_of_retry, self._warn_of_skip = RecurringWarning(), RecurringWarning()

    def __call__(self, call: RewardBatch) -> Scores:
        """Score the call. If that keeps failing, skip the groups at fault or raise `UserError`."""
        outcome, pause = self._try(call), _FIRST_PAUSE
        for _ in range(self.settings.retries):
            if isinstance(outcome, Scores):
                break
            self._warn_of_retry(f"{self._subject} {outcome}, and is tried again.")
            time.sleep(pause)
            outcome, pause = self._try(call), min(2 * pause, _LONGEST_PAUSE)
        if isinstance(outcome, Scores):
            return outcome
        self._check_completion_type(call, outcome)
        if self.settings.on_error == "skip":
            return self._skip_failing_groups(call)
        raise UserError(f"{self._subject} {self._locate(call, outcome)}")

    def _check_completion_type(self, call: RewardBatch, failure: RewardFailure) -> None:
        """Raise `UserError` naming `reward.completions`, if the other type mends the failure."""
        if not isinstance(failure.__context__, TypeError | AttributeError):
            return
        for as_text, setting in ((True, "text"), (False, "messages")):
            other = call.with_completions(as_text)
            is_new = other.columns["completions"] != call.columns["completions"]
            # The first call is made again, since a passing fault may have ended meanwhile.
            if is_new and self._works(other) and not self._works(call):
                raise UserError(
                    f"{self._subject} {failure}. It works with completions as {setting}, so set "
                    f"reward.completions={setting}."
                )

    def _works(self, call: RewardBatch) -> bool:
        return isinstance(self._try(call), Scores)

    def _try(self, call: RewardBatch) -> Scores | RewardFailure:
        try:
            return self.function(call)
        except RewardFailure as failure:
            return failure

    def _skip_failing_groups(self, call: RewardBatch) -> Scores:
        """Score the groups one by one, and mark those that fail as `Skipped`."""
        parts, failures, timeouts = list[Scores](), dict[int, RewardFailure](), 0
        for index in range(len(call.groups)):
            if timeouts < _ENOUGH_FAILURES:  # or a function that hangs would take days to skip
                outcome = self._try(call.for_group(index))
                timeouts = timeouts + 1 if isinstance(outcome, RewardTimeout) else 0
            if isinstance(outcome, Scores):
                parts.append(outcome)
            else:
                parts.append(Scores([Skipped()] * call.for_group(index).size))
                failures[index] = outcome
        if failures:
            index, failure = next(iter(failures.items()))
            where = call.locations[index] if len(failures) < len(parts) else "the whole call"
            self._warn_of_skip(
                f"{self._subject} {failure}, on {where}. Such groups are left unscored.",
                len(failures),
            )
        return Scores.joined(parts)

    def _locate(self, call: RewardBatch, failure: RewardFailure) -> str:
        """Describe the failure, naming a row only if it fails alone while another works."""
        if len(call.groups) == 1:
            return f"{failure}, in a call that held only {call.locations[0]}. {_SKIP}"
        suspects, has_worked = [], False
        for index in range(len(call.groups)):
            if self._works(call.for_group(index)):
                has_worked = True
            else:
                suspects.append(index)
            if (has_worked and suspects) or len(suspects) == _ENOUGH_FAILURES:
                break
        if not has_worked:
            return f"{failure}, and failed on every row that was then tried alone."
        for index in suspects:  # again, since an outage may have ended meanwhile
            if isinstance(again := self._try(call.for_group(index)), RewardFailure):
                return f"{again}, on {call.locations[index]}. {_SKIP}"
        return (
            f"{failure}, but no row was found to fail alone. If it fails now and then, raise "
            "reward.retries or set reward.on_error=skip."
        )
