"""One padded row for each sample, through the model's own forward and `generate`.

It serves the models that the shared path can't, and it is that path's oracle.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from lever_grpo.policies.language.chooser import Chooser
from lever_grpo.policies.language.head import Head, TokenScores
from lever_grpo.policies.language.renderer import Tokens
from lever_grpo.pretrained import generate_greedily, left_padded


class PlainPath:
    def __init__(self, model: Any, head: Head) -> None:
        self.model = model
        self.head = head
        self.takes = set(inspect.signature(model.forward).parameters)

    def score(
        self, prompts: Sequence[Tokens], completions: Sequence[Sequence[Tokens]]
    ) -> TokenScores:
        pairs = [
            (prompt, one) for prompt, own in zip(prompts, completions, strict=True) for one in own
        ]
        ids, mask = left_padded([prompt + one for prompt, one in pairs], self.model.device)
        lengths = torch.tensor([len(one) for _, one in pairs], device=ids.device)
        longest = max(len(one) for _, one in pairs)
        options = {
            "position_ids": (mask.cumsum(-1) - 1).clamp(min=0),
            "logits_to_keep": longest + 1,
        }
        options = {name: value for name, value in options.items() if name in self.takes}
        logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False, **options).logits
        # Rows end together, so each completion is the end of its row.
        own = torch.arange(longest, device=ids.device) >= longest - lengths[:, None]
        return self.head.score_logits(logits[:, -longest - 1 : -1][own], ids[:, -longest:][own])

    def generate(self, prompts: Sequence[Tokens], count: int, chooser: Chooser) -> None:
        ids, mask = left_padded([one for one in prompts for _ in range(count)], self.model.device)
        going = True

        def impose(_: Tensor, logits: Tensor) -> Tensor:
            """`generate` only runs the model: it is left with no choice but the chooser's."""
            nonlocal going
            going = going and chooser.choose(logits[chooser.rows])
            return torch.zeros_like(logits).scatter_(
                1, chooser.tokens[:, chooser.step - 1, None], 1
            )

        def done(written: Tensor, *_: Any, **__: Any) -> Tensor:
            return written.new_full((len(written),), not going, dtype=torch.bool)

        generate_greedily(
            self.model,
            ids,
            mask,
            chooser.limit,
            logits_processor=LogitsProcessorList([impose]),
            stopping_criteria=StoppingCriteriaList([done]),
        )
