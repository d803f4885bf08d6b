"""A run's evaluation results, for summary.json and for the table that is printed at its end."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from lever_grpo.core.estimates import (
    Estimate,
    by_task,
    estimate,
    format_score,
    is_share,
    paired_gain,
    score_range,
    scores_of,
)
from lever_grpo.core.rollouts import Prediction
from lever_grpo.runs.breakdowns import TextTable, breakdowns, sampled_names
from lever_grpo.runtime import console
from lever_grpo.tasks.protocol import Task

_PACKAGES = ("lever-grpo", "torch", "transformers", "peft", "pytorch-lightning", "hydra-core")
# The findings that change what a run's scores mean, and so belong in its verdict.
VERDICT_FINDINGS = {"reward_hacking": "The reward was gamed", "collapse": "Training collapsed"}


@dataclass
class Results:
    """A run's test and validation predictions, and a record of each of its training stages.

    Predictions and their display titles are keyed by entry: a baseline's name, `start`, `pretrain`
    or `grpo`.
    """

    task: Task[Any] | None = None  # None in a run that failed before it had one
    test: dict[str, list[Prediction]] = field(default_factory=dict)
    val: dict[str, list[Prediction]] = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)  # the doctor's evidence, by its code

    def summary(self, status: str, seed: int) -> dict[str, Any]:
        """Return the contents of summary.json, with `findings` empty for the caller to fill."""
        return {
            "status": status,
            "eval": self._summarise(self.test),
            "val": self._summarise(self.val),
            "findings": [],
            "stages": self.stages,
            "scored_by": self.task and self.task.scored_by,
            "seed": seed,
            "data_fingerprint": self.task and self.task.fingerprint,
            "identity": self.task and self.task.identity,
            "versions": _package_versions(),
        }

    def show(self) -> None:
        """Print the tables of test scores, and what GRPO changed, in the terminal."""
        assert self.task is not None
        console.show_table(self._main_table())
        if self.task.headline:
            console.show_table(self._headline_table(self.task.headline))
        for title, table in self.breakdowns().items():
            console.show(f"{title}, with 95% intervals:")
            console.show_table(table)
        count = len(next(iter(self.test.values())))
        lines = [f"{count} test examples. Scores are {self.task.scored_by}.", *self.verdict()]
        lines += self.task_verdicts()
        console.show("\n".join(lines))

    def card_scores(self) -> dict[str, dict[str, float]]:
        """Return each entry's main test scores and number of examples, for a model card."""
        names = (*self.scores, "examples")
        test = self._summarise(self.test)
        return {self.titles.get(x, x): {name: test[x][name] for name in names} for x in test}

    def breakdowns(self) -> dict[str, TextTable]:
        """Return the tables of the scores by sampling and of each named test set, by title."""
        titled = {self.titles.get(entry, entry): rows for entry, rows in self.test.items()}
        return breakdowns(titled, self.scores)

    def estimate(self, entry: str, score: str) -> Estimate:
        """Return an entry's mean of `score` on the test data, with its 95% interval."""
        seen = (x for rows in self.test.values() for x in scores_of(rows, score).values())
        return estimate([*scores_of(self.test[entry], score).values()], score_range(seen))

    @property
    def scores(self) -> tuple[str, ...]:
        """The scores to report. Accuracy is left out if every reward is graded and none correct."""
        rows = [row for rows in (*self.test.values(), *self.val.values()) for row in rows]
        terms = {name for row in rows for name in row.scores if name.startswith("terms/")}
        values = [{row.scores[name] for row in rows if name in row.scores} for name in terms]
        is_graded = bool(values) and not any(seen <= {0, 1} for seen in values)
        has_correct = any(row.scores.get("accuracy") for row in rows)
        return ("reward",) if is_graded and not has_correct else ("accuracy", "reward")

    @property
    def main_score(self) -> str:
        """Accuracy, or the reward for a task that never calls a test answer correct."""
        rows = (row for rows in self.test.values() for row in rows)
        return "accuracy" if any(row.scores.get("accuracy") for row in rows) else "reward"

    def gain(self, score: str, task: str | None = None) -> Estimate | None:
        """Estimate how much GRPO changed `score` on the test data, or on one task's part of it.

        Returns None if GRPO did not run, or validation kept the weights from before it.
        """
        if "grpo" not in self.test or "grpo" not in self.stages or _is_undone(self.stages["grpo"]):
            return None
        both = self.test["grpo"], self.test.get("pretrain") or self.test["start"]
        after, before = ([x for x in rows if task in (None, x.task)] for rows in both)
        return paired_gain(scores_of(after, score), scores_of(before, score))

    def task_gains(self) -> dict[str, Estimate]:
        """Return GRPO's gain in the main score on each task of a mix."""
        tasks = by_task(self.test.get("grpo", []))
        return {name: gain for name in tasks if (gain := self.gain(self.main_score, name))}

    def task_verdicts(self) -> list[str]:
        """Return a sentence on what GRPO did for each task of a mix, and the task's remarks."""
        score = self.main_score
        sentences = [
            f"On {name}, GRPO changed test {score} by {format_gain(gain, score)}: "
            f"{'more than' if gain.is_significant else 'within'} noise."
            for name, gain in self.task_gains().items()
        ]
        if self.task and "grpo" in self.test:
            sentences += self.task.remarks(self.test["grpo"])
        return sentences

    def verdict(self) -> list[str]:
        """Return sentences on the stages that validation undid, and on GRPO's change in scores."""
        lines = [
            f"Validation preferred the weights from before {stage['title']}, so those were kept."
            for stage in self.stages.values()
            if _is_undone(stage)
        ]
        for entry, rows in self.test.items():
            scored = sum(bool(row.scores) for row in rows)
            if scored < len(rows):
                lines.append(
                    f"Only {scored} of {len(rows)} test examples have a score for "
                    f"{self.titles.get(entry, entry)}. The rest count as wrong, and have no reward."
                )
        for score in (*self.scores, *sampled_names(self.test.get("grpo", []))):
            if gain := self.gain(score):
                change = format_gain(gain, score)
                conclusion = "more than noise" if gain.is_significant else "within noise"
                if gain.low > 0 and "reward_hacking" in self.warnings:
                    conclusion += ", but the reward was gamed"
                lines.append(f"GRPO changed test {score} by {change}: {conclusion}.")
        for code, statement in VERDICT_FINDINGS.items():
            if code in self.warnings:
                lines.append(f"{statement} ({code}). {self.warnings[code]}")
        return lines

    def _summarise(self, entries: dict[str, list[Prediction]]) -> dict[str, dict[str, float]]:
        """Return the task's metrics for each entry's predictions."""
        return {entry: self.task.summarise(rows) for entry, rows in entries.items() if self.task}

    def _main_table(self) -> TextTable:
        """Return a table with a row of scores for each entry, and an interval for the first."""
        (first, *others), val = self.scores, self._summarise(self.val)
        headers = ["", f"test {first}", "95% interval", *(f"test {score}" for score in others)]
        table = [headers + [f"val {first}"] * bool(val)]
        for entry in self.test:
            leading = self.estimate(entry, first)
            row = [
                self.titles.get(entry, entry),
                format_score(leading.mean, first),
                f"{format_score(leading.low, first)} to {format_score(leading.high, first)}",
                *(format_score(self.estimate(entry, score).mean, score) for score in others),
            ]
            table.append([*row, format_score(val[entry][first], first)] if val else row)
        return table

    def _headline_table(self, names: Sequence[str]) -> TextTable:
        """Return a table of the named test metrics, with a column for each entry."""
        test = self._summarise(self.test)
        shared = [name for name in names if all(name in metrics for metrics in test.values())]
        rows = [[name, *(f"{metrics[name]:.3g}" for metrics in test.values())] for name in shared]
        return [["", *(self.titles.get(entry, entry) for entry in test)], *rows]


def format_gain(gain: Estimate, score: str) -> str:
    """Format a signed gain with its 95% interval, in percentage points if `score` is a share."""
    scale, digits, unit = (100, 1, " points") if is_share(score) else (1, 3, "")
    mean, low, high = (f"{scale * value:+.{digits}f}" for value in (gain.mean, gain.low, gain.high))
    return f"{mean}{unit} (95% interval {low} to {high}, paired)"


def _is_undone(stage: dict[str, Any]) -> bool:
    """Say whether validation has kept the weights that a stage began with."""
    return bool(stage.get("kept_step") == stage.get("first_step", 0))


def _package_versions() -> dict[str, str]:
    """Return the versions of Python and of those main packages that are installed."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
