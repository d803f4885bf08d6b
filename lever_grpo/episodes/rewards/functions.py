"""One reward function of a run: its calls, its retries, and what follows if it keeps failing."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

from lever_grpo.config.language import Functions
from lever_grpo.episodes.rewards.batch import RewardBatch
from lever_grpo.episodes.rewards.scoring import Scores, Skipped, describe, score
from lever_grpo.errors import UserError
from lever_grpo.runtime.recurring_warning import RecurringWarning
from lever_grpo.workers.calls import Call, CallFailure, Code, InstanceLost
from lever_grpo.workers.in_trainer import Inline
from lever_grpo.workers.placement import Pool, Workers, ask

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds before a retry; it doubles
_ENOUGH_TIMEOUTS = 4  # in a row, to show that the function hangs whatever it is given
_ONLY_OURS = [f"lever_grpo_{name}" for name in ("rows", "examples", "rollouts", "episodes")]

Outcome = Scores | CallFailure


class RewardFunction:
    """A reward function under `reward.timeout`, `reward.retries` and `reward.on_error`.

    A user's gets one group in a call, under that group's seed. So its rewards don't depend on how
    groups are dealt to ranks, and a fault is that of one row. A sync one of ours gets all at once.
    """

    def __init__(
        self, name: str, code: Code, is_ours: bool, settings: Functions, workers: Workers | None
    ) -> None:
        self.code = code
        self.is_ours = is_ours
        self.settings = settings
        self._subject = f"The reward function {name}"
        self._pool: Pool = workers.pool_for("reward", code.source) if workers else Inline()
        self.description = ask(self._pool, Call(describe, code, (code.source,)), self._subject)
        if workers and workers.has_environments and self.description.may_read_environments:
            self._pool = workers.pool_beside_environments(code.source)
        self._begun: dict[int, Future[Scores]] = {}  # by the group's seed
        self._warn_of_retry = RecurringWarning()
        self._warn_of_skip = RecurringWarning()

    @property
    def runs_beside_sampling(self) -> bool:
        """Whether a call leaves the trainer's thread free."""
        return self.description.is_async or not self._pool.is_inline

    def begin(self, group: RewardBatch) -> None:
        """Start scoring one group, which a later call with the same seed will ask for."""
        self._begun[group.seeds[0]] = self._submit(group)

    def cancel(self) -> None:
        """Give up the groups that were begun."""
        while self._begun:
            self._begun.popitem()[1].cancel()

    def __call__(self, batch: RewardBatch) -> Scores:
        """Score a batch. Groups that keep failing are skipped, or else raise `UserError`."""
        if self.is_ours and not self.runs_beside_sampling:
            [outcome] = self._outcomes([batch])
            if isinstance(outcome, Scores):
                return outcome
        groups = list(map(batch.for_group, range(len(batch.groups))))
        outcomes = self._outcomes(groups)
        for attempt in range(self.settings.retries):
            if failed := _failed(outcomes):
                failure = next(iter(failed.values()))
                self._warn_of_retry(f"{self._subject} {failure.description}, and is tried again.")
                time.sleep(min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE))
                again = self._outcomes([groups[i] for i in failed])
                for i, outcome in zip(failed, again, strict=True):
                    outcomes[i] = outcome
        if failed := _failed(outcomes):
            self._report(groups, failed)
        pairs = zip(outcomes, groups, strict=True)
        return Scores.joined(
            [x if isinstance(x, Scores) else Scores([Skipped()] * group.size) for x, group in pairs]
        )

    def _submit(self, batch: RewardBatch) -> Future[Scores]:
        known = self.description
        columns = {
            name: values
            for name, values in batch.columns.items()
            if name in known.parameters or (known.takes_any and name not in _ONLY_OURS)
        }
        call = Call(
            score,
            self.code,
            (batch.size, columns, batch.shared),
            instances=tuple(batch.environments) if known.may_read_environments else (),
            seed=None if self.is_ours else ("reward", batch.seeds[0]),
            timeout=None if self.is_ours else self.settings.timeout,
            setting="reward.timeout",
        )
        return self._pool.submit(call)

    def _outcomes(self, batches: Sequence[RewardBatch]) -> list[Outcome]:
        """Call the function once on each batch. If it hangs, the rest are not waited for."""
        begun = self._begun
        futures = [
            begun.pop(x.seeds[0]) if x.seeds[0] in begun else self._submit(x) for x in batches
        ]
        patience = 1 if self.settings.on_error == "stop" else _ENOUGH_TIMEOUTS
        outcomes: list[Outcome] = []
        timeouts = 0
        try:
            for future in futures:
                try:
                    outcomes.append(future.result())
                    timeouts = 0
                except CallFailure as failure:
                    outcomes.append(failure)
                    timeouts = timeouts + 1 if failure.kind == "timeout" else 0
                if timeouts == patience:
                    break
        finally:
            for future in futures:
                future.cancel()
        return outcomes + outcomes[-1:] * (len(batches) - len(outcomes))

    def _report(self, groups: Sequence[RewardBatch], failed: dict[int, CallFailure]) -> None:
        """Raise `UserError` for the first failure, or under `reward.on_error=skip` warn of it."""
        index, failure = next(iter(failed.items()))
        self._check_completion_type(groups[index], failure)
        where = groups[index].locations[0]
        if len(failed) == len(groups) > 1 and failure.kind != "timeout":
            where = f"each of the {len(groups)} rows that it was given"
        problem = f"{self._subject} {failure.description}, on {where}."
        are_lost = all(isinstance(each, InstanceLost) for each in failed.values())
        if self.settings.on_error == "stop" and not are_lost:
            advice = self._advice(groups[index])
            raise UserError(f"{problem} {advice}{failure.trace}") from failure.__cause__
        self._warn_of_skip(f"{problem} Such groups are left unscored.", len(failed))

    def _advice(self, group: RewardBatch) -> str:
        """Say which arguments the group's row lacks, or else how to go on past its failure."""
        given = {*group.columns, *group.shared, *["environments"] * bool(group.environments)}
        if not (missing := self.description.required - given):
            return "reward.on_error=skip leaves such a group unscored."
        offered = ", ".join(sorted(given.difference(_ONLY_OURS)))
        return (
            f"The rows have no column {' or '.join(sorted(missing))}. Add it, or name another "
            f"function in reward.functions. It can take: {offered}."
        )

    def _check_completion_type(self, group: RewardBatch, failure: CallFailure) -> None:
        """Raise `UserError` naming `reward.completions`, if the other type mends the failure."""
        if failure.kind not in ("TypeError", "AttributeError"):
            return
        for as_text, setting in ((True, "text"), (False, "messages")):
            other = group.with_completions(as_text)
            is_new = other.columns["completions"] != group.columns["completions"]
            # The first call is made again, since a passing fault may have ended meanwhile.
            if is_new and [*_failed(self._outcomes([other, group]))] == [1]:
                raise UserError(
                    f"{self._subject} {failure.description}. It works with completions as "
                    f"{setting}, so set reward.completions={setting}."
                )


def _failed(outcomes: Sequence[Outcome]) -> dict[int, CallFailure]:
    return {i: outcome for i, outcome in enumerate(outcomes) if isinstance(outcome, CallFailure)}
