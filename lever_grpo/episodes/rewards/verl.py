"""An adapter for verl's reward functions, which score one completion at a time."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lever_grpo.config.functions import accepted_arguments, signature_of
from lever_grpo.episodes.rewards.batch import completion_text
from lever_grpo.errors import UserError

_TRUTH_COLUMNS = ("reward_model", "ground_truth", "answer")


def is_verl_function(function: Callable[..., Any]) -> bool:
    """Return whether the function is like verl's `compute_score`, and not like one of TRL's."""
    parameters = signature_of(function).parameters
    return "solution_str" in parameters and "completions" not in parameters


def from_verl(compute_score: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a sync or async `compute_score` as a TRL reward function."""
    signature = signature_of(compute_score)

    def reward(completions: Sequence[Any], log_metric: Any, log_extra: Any, **columns: Any) -> Any:
        truth = signature.parameters.get("ground_truth")
        if truth and truth.default is truth.empty and not columns.keys() & _TRUTH_COLUMNS:
            raise UserError(
                "A reward function takes verl's ground_truth, and the rows have no column "
                f"{' or '.join(_TRUTH_COLUMNS)}."
            )
        texts = columns.get("lever_grpo_responses") or map(completion_text, completions)
        results = [
            compute_score(**accepted_arguments(signature, _arguments(text, index, columns)))
            for index, text in enumerate(texts)
        ]

        async def awaited() -> list[Any]:
            return _scores(await asyncio.gather(*results), log_metric, log_extra)

        is_async = inspect.iscoroutine(results[0])
        return awaited() if is_async else _scores(results, log_metric, log_extra)

    return reward


def _arguments(text: str, index: int, columns: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return the keywords with which verl scores the completion at `index`."""

    def cell(name: str) -> Any:
        return columns[name][index] if name in columns else None

    reward_model = cell("reward_model")
    truth = cell("ground_truth" if "ground_truth" in columns else "answer")
    return {
        "data_source": cell("data_source"),
        "solution_str": text,
        "ground_truth": reward_model["ground_truth"] if reward_model else truth,
        "extra_info": cell("extra_info") or {},
    }


def _scores(results: Sequence[Any], log_metric: Any, log_extra: Any) -> list[Any]:
    """Return each result's score, and log what else the results that are dicts hold."""
    extras: defaultdict[str, list[Any]] = defaultdict(lambda: [None] * len(results))
    for index, result in enumerate(results):
        for name in result if isinstance(result, Mapping) else ():
            if name != "score":
                value = extras[name][index] = result[name]
                if not isinstance(value, str):
                    with suppress(TypeError, ValueError):  # only a number is a metric
                        log_metric(name, value)
    for name, values in extras.items():
        log_extra(name, values)
    return [result["score"] if isinstance(result, Mapping) else result for result in results]
