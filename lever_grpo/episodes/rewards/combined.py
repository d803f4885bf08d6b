"""Combining reward functions into one result for each completion, and reading completions."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from lever_grpo.config.language import Functions
from lever_grpo.core.rollouts import RewardResult, reward_name
from lever_grpo.data.chat.conversations import with_thought
from lever_grpo.episodes.rewards.batch import RewardBatch, completion_messages
from lever_grpo.episodes.rewards.functions import RewardFunction
from lever_grpo.episodes.rewards.scoring import Reward, Skipped
from lever_grpo.errors import UserError
from lever_grpo.runtime import secrets
from lever_grpo.workers.calls import Code
from lever_grpo.workers.placement import Workers

# For each completion, whether its prompt ends in a `<think>` that the chat template wrote.
InThought = Sequence[bool] | None


class Rewards:
    """The weighted sum of the reward functions that `reward.functions` names."""

    def __init__(
        self,
        settings: Functions,
        built_in: Mapping[str, Callable[..., Any]],
        workers: Workers | None = None,
    ) -> None:
        self.settings = settings
        self.functions: dict[str, RewardFunction] = {}
        for source in settings.functions:
            name = reward_name(source)
            if ":" not in source and name not in built_in:
                raise UserError(
                    f"reward.functions: {name} is neither FILE.py:FUNCTION, nor MODULE:FUNCTION, "
                    f"nor hf:MODEL, nor one of: {', '.join(built_in)}."
                )
            if name in self.functions:
                raise UserError(f"reward.functions has two functions named {name}. Rename one.")
            given = built_in.get(source)
            module = source if given is None else given.__module__
            is_ours = module.startswith(("lever_grpo.", "functools"))
            code = Code(source, given)
            self.functions[name] = RewardFunction(name, code, is_ours, settings, workers)
        weights = settings.weights or [1.0] * len(self.functions)
        self.weights = dict(zip(self.functions, weights, strict=True))
        # A reward model's logit says nothing of what is correct.
        checkers = (source for source in settings.functions if not source.startswith("hf:"))
        self.accuracy_names = settings.accuracy or list(map(reward_name, checkers))[:1]
        if not set(self.accuracy_names) <= set(self.functions):
            raise UserError(f"reward.accuracy must be null, or among: {', '.join(self.functions)}.")

    @property
    def names_in_code(self) -> set[str]:
        """The parameters and quoted words of the functions that a user has named or written."""
        named = (x for x in self.functions.values() if ":" in x.code.source or not x.is_ours)
        return {name for function in named for name in function.description.names}

    @property
    def can_begin(self) -> bool:
        """Whether any function can score a group while others are still being sampled."""
        return any(function.runs_beside_sampling for function in self.functions.values())

    def begin(self, group: RewardBatch) -> None:
        """Have those functions start on a group, which a later call will hold."""
        for function in self.functions.values():
            if function.runs_beside_sampling:
                function.begin(self._typed(group))

    def cancel(self) -> None:
        """Give up the groups that were begun."""
        for function in self.functions.values():
            function.cancel()

    def _typed(self, call: RewardBatch) -> RewardBatch:
        form = self.settings.completions
        return call if form == "auto" else call.with_completions(as_text=form == "text")

    def __call__(self, call: RewardBatch) -> list[list[RewardResult]]:
        """Return each group's results."""
        call = self._typed(call)
        logged: defaultdict[str, list[float]] = defaultdict(list)
        rewards, extras = {}, {}
        for name, function in self.functions.items():
            scores = function(call)
            rewards[name] = scores.rewards
            extras.update(scores.extras)
            for metric, value in scores.metrics:
                logged[metric].append(value)
        metrics = {name: fmean(values) for name, values in logged.items()}
        groups = ({name: rewards[name][span] for name in rewards} for span in call.groups)
        results = [result for group in groups for result in self._combine_group(group, metrics)]
        for i, result in enumerate(results if extras else ()):
            own = {name: _json_value(values[i]) for name, values in extras.items()}
            results[i] = replace(result, extras=own)
        return [results[span] for span in call.groups]

    def _combine_group(
        self, rewards: Mapping[str, Sequence[Reward]], metrics: Mapping[str, float]
    ) -> list[RewardResult]:
        """Combine one group's rewards, given by function name, into a result for each completion.

        A function that returns None for the whole group does not apply to it. One that has a
        weight and misses only some completions leaves those unscored.
        """
        if any(isinstance(values[0], Skipped) for values in rewards.values()):
            return [
                RewardResult(None, metrics=metrics) for _ in zip(*rewards.values(), strict=True)
            ]
        applicable = [name for name in rewards if set(rewards[name]) != {None}]
        weighted = [name for name in applicable if self.weights[name]]
        accuracy_name = next((name for name in self.accuracy_names if name in applicable), "")
        results = []
        for values in zip(*rewards.values(), strict=True):
            pairs = zip(rewards, values, strict=True)
            terms = {name: value for name, value in pairs if isinstance(value, float)}
            if not weighted or not set(weighted) <= set(terms):
                results.append(RewardResult(None, metrics=metrics))
                continue
            total = sum(self.weights[name] * terms[name] for name in weighted)
            correct = accuracy_name in terms and terms[accuracy_name] >= self.settings.correct_at
            results.append(RewardResult(total, correct, terms, metrics))
        return results


def _json_value(value: Any) -> Any:
    """Return a number or None as it is, and anything else as text without secrets."""
    return value if isinstance(value, int | float | None) else secrets.hidden(str(value))


def full_texts(completions: Sequence[Any], in_thought: InThought = None) -> list[str]:
    """Return each completion's text, with `<think>` in front if its prompt ended in that tag."""
    pairs = zip(completions, in_thought or [False] * len(completions), strict=True)
    replies = ((completion_messages(completion)[-1], opened) for completion, opened in pairs)
    return [
        "<think>" * (opened and "reasoning_content" not in x) + with_thought(x)
        for x, opened in replies
    ]


def block(tag: str, text: str) -> re.Match[str] | None:
    """Find the first `<tag>...</tag>` in a text. The match's group 1 is its content."""
    # Trying only the first opening tag keeps this linear. If it is never closed, no later one is.
    start = max(text.find(f"<{tag}>"), 0)
    return re.compile(f"<{tag}>(.*?)</{tag}>", re.S).match(text, start)


def strip_thinking(completions: Sequence[Any], in_thought: InThought) -> list[str]:
    """Return each completion's text after its last `</think>`, without any unfinished thinking."""
    texts = full_texts(completions, in_thought)
    return [text.rpartition("</think>")[2].partition("<think>")[0].strip() for text in texts]
