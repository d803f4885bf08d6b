"""The fast path: a prompt is computed once for its whole group, when sampling and when scoring.

The model runs as it is, but for an attention function that hands its work to a `layout`.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from lever_grpo.policies.language.chooser import Chooser
from lever_grpo.policies.language.cpu_linears import quick_linears
from lever_grpo.policies.language.group_cache import GroupCache
from lever_grpo.policies.language.head import Head, TokenScores
from lever_grpo.policies.language.packing import Packing
from lever_grpo.policies.language.renderer import Tokens

ATTENTION = "lever_grpo_shared"


class Layout(Protocol):
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """All are [tokens, heads, dim]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    layout: Layout | None = options.pop("layout", None)
    if layout is None:  # so the model still works for anyone who calls it as usual
        return _SDPA(module, query, key, value, mask, **options)
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    return layout.attend(module.layer_idx, q, k, v, options.get("scaling"))[None], None


_SDPA = AttentionInterface()["sdpa"]
AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])


class SharedPath:
    def __init__(self, model: Any, head: Head) -> None:
        self.model = model
        self.head = head

    def score(
        self, prompts: Sequence[Tokens], completions: Sequence[Sequence[Tokens]]
    ) -> TokenScores:
        packing = Packing(prompts, completions, self.model.device)
        hidden = self._run(packing.tokens, packing.positions, packing)[packing.predictors]
        targets = [token for own in completions for completion in own for token in completion]
        return self.head.score_hidden(hidden, torch.tensor(targets, device=hidden.device))

    def generate(self, prompts: Sequence[Tokens], count: int, chooser: Chooser) -> None:
        packing = Packing(prompts, [[] for _ in prompts], self.model.device)
        cache = GroupCache(packing, count, chooser.limit)
        hidden = self._run(packing.tokens, packing.positions, cache)[packing.prompt_ends]
        logits = self.head.logits(hidden).repeat_interleave(count, dim=0)
        with quick_linears(self.model):
            while chooser.choose(logits):  # rows that have finished leave the batch
                positions = cache.advance(chooser.rows)
                logits = self.head.logits(self._run(chooser.newest[None], positions[None], cache))

    def _run(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """The last hidden states, [tokens, hidden]."""
        unused_mask = tokens.new_ones((1, 1, 1, 1), dtype=torch.bool)  # stops one being built
        output = self.model.base_model(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=unused_mask,
            use_cache=False,
            layout=layout,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden
