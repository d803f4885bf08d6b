"""SFT targets, as groups whose one rollout is a row's reference completion or dialogue."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Self

from lever_grpo.core.lazy import Lazy
from lever_grpo.core.rollouts import Group, RewardResult, Rollout
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.records import BadRows
from lever_grpo.episodes.examples import EAGER_ROWS, PromptExample
from lever_grpo.errors import UserError
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.turns import TurnRenderer
from lever_grpo.runtime import console
from lever_grpo.tasks.chat.dialogues import dialogue_target

TargetMaker = Callable[[ChatRow], str]
TargetTexts = Iterator[tuple[PromptExample, str]]


@dataclass(frozen=True, kw_only=True)
class LazyTargetGroup(Group):
    """An SFT group that is sure to fit the length limit, and so is tokenised only on first use."""

    example: PromptExample
    rollouts: Lazy[list[Rollout]] = Lazy()  # type: ignore[assignment]

    def scored(self) -> Self:
        """Return the group as it is: its rollout is always scored, and a copy would tokenise it."""
        return self


def target_groups(
    examples: Sequence[PromptExample],
    make_target: TargetMaker | None,
    renderer: Renderer,
    limit: int,
    skip: bool,
) -> list[Group]:
    """Return an SFT group for each example that has a target.

    The target is what `make_target` makes of the row, or else its dialogue or completion. A row
    whose prompt and target exceed `limit` tokens raises UserError, or is left out under `skip`.
    """

    bad_rows, groups, results = BadRows(skip), list[Group](), [RewardResult(1.0, correct=True)]

    def tokenise(group: LazyTargetGroup) -> list[Rollout]:
        try:
            return [_target(group.example, str(group.example.row.completion), renderer, limit)]
        except ValueError as error:
            raise UserError(f"{group.example.row.where}: {error}.") from None

    texts = _make_targets(examples, make_target) if make_target else _row_completions(examples)
    for example, text in texts:
        if not make_target and _length_bound(example, text, renderer) <= limit:
            groups.append(LazyTargetGroup(example=example, rollouts=tokenise, results=results))
            continue
        try:
            groups.append(Group(example, [_target(example, text, renderer, limit)], results))
        except ValueError as error:
            bad_rows.add(f"{example.row.where}: {error}.")
    bad_rows.report()
    if not groups:
        raise UserError("SFT needs rows with a completion, and none has one. Set sft.max_steps=0.")
    return groups


def median_length(examples: Sequence[PromptExample], renderer: Renderer) -> float | None:
    """Return the median length in tokens of the rows' completions, or None if none has one."""
    texts = _row_completions(examples)
    lengths = [len(renderer.encode_completion(x.row.prompt, text)) for x, text in texts if text]
    return median(lengths) if lengths else None


def _target(example: PromptExample, text: str, renderer: Renderer, limit: int) -> Rollout:
    """Tokenise a row's dialogue, or else the text. Raise ValueError if it can't be a target."""
    if example.row.dialogue:
        rollout, length = dialogue_target(example, TurnRenderer(renderer))
    else:
        rollout = Rollout(renderer.encode_completion(example.row.prompt, text))
        length = example.length + len(rollout.actions)
    if length > limit:
        raise ValueError(f"it has {length} tokens; the limit is {limit}")
    return rollout


def _length_bound(example: PromptExample, text: str, renderer: Renderer) -> float:
    """Return an upper bound on a target's length with its prompt, or infinity to tokenise it now.

    The first dialogues are tokenised at once, to see that the template can write them.
    """
    if not (dialogue := example.row.dialogue):
        return example.length_bound + renderer.completion_bound(text)
    if example.id < EAGER_ROWS or dialogue.media:
        return math.inf
    following = dialogue.messages[dialogue.first_target :]
    return example.length_bound + sum(renderer.completion_bound(str(x)) for x in following)


def _row_completions(examples: Sequence[PromptExample]) -> TargetTexts:
    """Yield each example whose row has a completion, with that completion."""
    return ((example, text) for example in examples if (text := example.row.completion) is not None)


def _make_targets(examples: Sequence[PromptExample], make_target: TargetMaker) -> TargetTexts:
    """Yield each example with a newly made target, keeping those of one image together."""
    with console.progress("Making SFT targets", len(examples)) as advance:
        for example in sorted(examples, key=lambda example: example.row.media_keys):
            yield example, make_target(example.row)
            advance(1)
