"""An episode's tokens as a prompt, for sampling its next turn and for scoring its turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import torch

from lever_grpo.core.rollouts import GroupedRollouts, Rollout
from lever_grpo.models.vision.families import Inputs
from lever_grpo.models.vision.processor import MediaProcessor
from lever_grpo.rendering.tokens import Rendered, Tokens


@dataclass(frozen=True, eq=False, kw_only=True)
class Context(Rendered):
    """A prompt that is joined from parts, so that the sampled ones are never tokenised again."""

    pieces: tuple[Rendered, ...]
    media_tokens: int = 0  # what expanding its media's placeholders adds
    max_new_tokens: int | None = None  # what is left of the episode's limit

    @classmethod
    def of(cls, prompt: Rendered, length: int | None = None) -> "Context":
        """Return a prompt of one part without its example, given its length with its media."""
        tokens, media = prompt.tokens, prompt.media
        piece = Rendered(tokens=tokens, media=media, text=prompt.text)
        media_tokens = (length or prompt.length) - len(tokens)
        return cls(tokens=tokens, media=media, pieces=(piece,), media_tokens=media_tokens)

    def __add__(self, other: "Context") -> "Context":
        return Context(
            tokens=self.tokens + other.tokens,
            media=self.media + other.media,
            pieces=self.pieces + other.pieces,
            media_tokens=self.media_tokens + other.media_tokens,
        )

    @property
    def length(self) -> int:
        return len(self.tokens) + self.media_tokens

    @property
    def parts(self) -> tuple[Rendered, ...]:
        return self.pieces

    def room(self, max_new_tokens: int) -> int:
        return min(self.max_new_tokens or max_new_tokens, max_new_tokens)


def model_inputs(prompt: Rendered, processor: MediaProcessor) -> Inputs:
    """Return the processor's output for a prompt with media, keeping each part's own tokens."""
    inputs = processor.inputs("".join(part.text for part in prompt.parts), prompt.media)
    if len(prompt.parts) == 1:
        return inputs
    by_token = [name for name in inputs if name.endswith("_ids") or name == "attention_mask"]

    def of_part(part: Rendered) -> Inputs:
        if part.media:
            return processor.inputs(part.text, part.media)
        ids = torch.tensor([part.tokens])
        zeros = dict.fromkeys(by_token, torch.zeros_like(ids))
        return zeros | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    parts = list(map(of_part, prompt.parts))
    return inputs | {name: torch.cat([part[name] for part in parts], dim=1) for name in by_token}


class Segments:
    """Rollouts as the prompts and completions that a backend scores.

    A backend reads images in prompts alone. So a rollout is one completion, observations and all,
    unless it was shown an image. Then it goes on as the completion of a longer prompt.
    """

    def __init__(self, examples: Sequence[Rendered], rollouts: GroupedRollouts) -> None:
        self.prompts: list[Rendered] = []
        self.completions: list[list[Tokens]] = []
        rows = [(x, each) for x, group in zip(examples, rollouts, strict=True) for each in group]
        is_chosen: list[bool] = []
        for example, rollout in rows:
            for prompt, span in _segments(example, rollout):
                if not self.prompts or prompt is not self.prompts[-1]:
                    self.prompts.append(prompt)
                    self.completions.append([])
                self.completions[-1].append(rollout.actions[span])
                is_chosen += rollout.loss_mask[span]
        # Among all of the completions' tokens, the indices of those that the policy chose.
        self.chosen = torch.tensor([*compress(range(len(is_chosen)), is_chosen)], dtype=torch.long)


def _segments(example: Rendered, rollout: Rollout) -> Iterator[tuple[Rendered, slice]]:
    """Yield each of a rollout's prompts, with the actions after it up to the last chosen one."""
    prompts = {0: example} | dict(rollout.contexts)
    for start, end in zip(prompts, [*prompts, len(rollout.actions)][1:], strict=True):
        while end > start + 1 and not rollout.loss_mask[end - 1]:
            end -= 1
        yield prompts[start], slice(start, end)
