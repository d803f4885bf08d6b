"""The task that a user's class defines, with `data.kind=FILE.py:CLASS`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from lever_grpo.config.functions import blaming, find
from lever_grpo.core.rollouts import Prediction
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.errors import UserError
from lever_grpo.tasks import custom
from lever_grpo.tasks.chat.spec import TaskSpec

_SPLITS = ("train", "val", "test")


def own_spec(name: str) -> TaskSpec:
    """Make the user's class, and return a spec with whichever of its three parts it has."""
    subject, task_class = f"The task {name}", find(name)
    with blaming(subject):
        task = task_class()
        rewards = {function.__name__: function for function in getattr(task, "rewards", ())}
    spec = replace(
        custom.SPEC,
        rewards=rewards or custom.SPEC.rewards,
        sample_data=partial(_rows, task, subject),
    )
    if not hasattr(task, "metrics"):
        return spec
    return replace(spec, details=_details, metrics=partial(_metrics, task, subject), headline=None)


def _rows(task: Any, subject: str, seed: int) -> dict[str, Any]:
    if not hasattr(task, "rows"):
        raise UserError(f"{subject} has no method rows, so it needs data.train.")
    with blaming(subject) as fault:
        rows = task.rows()
    by_split = dict(rows) if isinstance(rows, Mapping) else {"train": rows}
    if "train" not in by_split or not set(by_split) <= set(_SPLITS):
        raise fault(f"gave the splits {list(by_split)}, not train and any of val and test")
    return by_split


def _details(row: ChatRow, output: str) -> dict[str, Any]:
    """Return the row's plain columns, which are stored with its prediction for the metrics."""
    columns = row.columns.items()
    plain = {name: value for name, value in columns if isinstance(value, str | int | float)}
    return {name: plain[name] for name in plain if name not in ("input", "output")}


def _metrics(task: Any, subject: str, predictions: Sequence[Prediction]) -> dict[str, float]:
    with blaming(subject) as fault:
        metrics = task.metrics([row.details | row.scores for row in predictions if row.scores])
    if not isinstance(metrics, Mapping):
        raise fault(f"returned a {type(metrics).__name__} from metrics, not a dict")
    for name, value in metrics.items():
        if not isinstance(value, Real) or not math.isfinite(value):
            raise fault(f"gave the metric {name} the value {value!r}, which is no finite number")
    return {str(name): float(value) for name, value in metrics.items()}
