"""The tables beside a run's main one: the scores by sampling, by named test set and by task."""

from collections.abc import Mapping, Sequence

from lever_grpo.core.estimates import (
    by_set,
    by_task,
    estimate,
    format_score,
    score_range,
    scores_of,
)
from lever_grpo.core.rollouts import Prediction

TextTable = list[list[str]]  # the first row holds the headers


def breakdowns(test: Mapping[str, list[Prediction]], scores: Sequence[str]) -> dict[str, TextTable]:
    """Return the tables by their titles. `test` has each entry's predictions, by its title."""
    tables = {}
    if sampled := sampled_names([row for rows in test.values() for row in rows]):
        tables["Greedy and sampled"] = _table(test, ["accuracy", *sampled])
    sets = {entry: by_set(rows) for entry, rows in test.items()}
    for name, examples in next(iter(sets.values()), {}).items():
        in_set = {entry: sets[entry][name] for entry in test}
        tables[f"{name}, {len(examples)} examples"] = _table(in_set, [scores[0], *sampled])
    tasks = {entry: by_task(rows) for entry, rows in test.items()}
    for name, examples in next(iter(tasks.values()), {}).items():
        of_task = {entry: tasks[entry][name] for entry in test}
        tables[f"Task {name}, {len(examples)} examples"] = _table(of_task, [*scores, *sampled])
    return tables


def sampled_names(predictions: Sequence[Prediction]) -> list[str]:
    """Return the names of avg@K and pass@K, if any of the predictions has them."""
    names = {name for prediction in predictions for name in prediction.scores}
    counts = [name.removeprefix("avg@") for name in names if name.startswith("avg@")]
    return [f"{kind}@{count}" for count in counts for kind in ("avg", "pass")]


def _table(entries: Mapping[str, Sequence[Prediction]], scores: Sequence[str]) -> TextTable:
    lines = [[entry, *(_cell(rows, score) for score in scores)] for entry, rows in entries.items()]
    return [["", *scores], *lines]


def _cell(predictions: Sequence[Prediction], score: str) -> str:
    """Format a score's mean and its 95% interval, or nothing if no prediction has that score."""
    if not (values := [*scores_of(predictions, score).values()]):
        return ""
    found = estimate(values, score_range(values) if score == "reward" else (0, 1))
    mean, low, high = (format_score(x, score) for x in (found.mean, found.low, found.high))
    return f"{mean} ({low} to {high})"
