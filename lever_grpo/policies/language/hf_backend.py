"""The plain path: one row for each completion, through the model's own forward.

It serves the models that the fast path can't, and the fast path is checked against it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, StoppingCriteriaList

from lever_grpo.models.pretrained import generate_greedily, pad_left
from lever_grpo.policies.language.attention import length_buckets
from lever_grpo.policies.language.decoding.token_sampler import TokenSampler
from lever_grpo.policies.language.head import Head, TokenLogprobs
from lever_grpo.rendering.context import model_inputs
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Completions, Rendered, Tokens


class HFBackend:
    """Runs a model through transformers' own forward and `generate`."""

    batches_media = False  # a prompt with media goes alone, as the processor gives it
    shares_prompts = False
    chunks_head = False  # true once `Head` is known to give the model's own logits

    def __init__(self, head: Head, renderer: Renderer) -> None:
        self.model, self.head, self.processor = head.model, head, renderer.processor

    def pin_media(self, prompts: Sequence[Rendered]) -> None:
        """Do nothing, since this backend keeps nothing between passes."""

    def caching_prefixes(self) -> AbstractContextManager[None]:
        """Do nothing, so that each turn of an episode computes the earlier ones again."""
        return nullcontext()

    def compute_logprobs(
        self,
        prompts: Sequence[Rendered],
        completions: Completions,
        temperature: float,
        one_pass: bool = False,
    ) -> TokenLogprobs:
        """Return the log-prob and entropy at every token of each prompt's completions."""
        pairs = zip(prompts, completions, strict=True)
        rows = [(prompt, tokens) for prompt, group in pairs for tokens in group]
        by_media = defaultdict(list)  # text rows may share a pass, and so may one prompt's rows
        for index, (prompt, _) in enumerate(rows):
            by_media[prompt if prompt.media else None].append(index)
        states: dict[int, Tensor] = {}
        for indices in by_media.values():
            lengths = [rows[i][0].length + len(rows[i][1]) for i in indices]
            for bucket in length_buckets(lengths, share=0 if one_pass else 0.85):
                members = [indices[i] for i in bucket]
                states |= dict(zip(members, self._states([rows[i] for i in members]), strict=True))
        joined = torch.cat([states[index] for index in range(len(rows))])
        targets = torch.tensor([x for _, tokens in rows for x in tokens], device=joined.device)
        of_states = self.head.from_hidden if self.chunks_head else self.head.from_logits
        return of_states(joined, targets, temperature)

    def _states(self, rows: Sequence[tuple[Rendered, Tokens]]) -> Sequence[Tensor]:
        """Return, for each row, the hidden states or logits that predict its completion's tokens.

        Rows are padded on the right, where no token sees it, so they need no mask or positions.
        """
        first, media = rows[0][0], dict[str, Tensor]()
        prompts = [prompt.tokens for prompt, _ in rows]
        if first.media:
            ids, _, media = self._media_inputs(first, len(rows))
            prompts = list(map(tuple, ids.tolist()))
        joined = [torch.tensor(prompts[i] + tokens[:-1]) for i, (_, tokens) in enumerate(rows)]
        ids = pad_sequence(joined, batch_first=True).to(self.model.device)
        for name in (name for name in media if name.endswith("type_ids")):
            media[name] = F.pad(media[name], (0, ids.shape[1] - len(prompts[0])))
        with self._head_inputs() as hidden:
            logits = self.model(input_ids=ids, use_cache=False, **media).logits
        states = (hidden[0] if self.chunks_head else logits).unbind()
        return [states[i][len(prompts[i]) - 1 : len(joined[i])] for i in range(len(rows))]

    @contextmanager
    def _head_inputs(self) -> Iterator[list[Tensor]]:
        """Collect the hidden states that reach the output layer, and let it see just one token."""
        captured: list[Tensor] = []

        def capture(_: object, inputs: tuple[Tensor]) -> Tensor:
            captured.append(inputs[0])
            return inputs[0][:, -1:]

        layer = self.model.get_output_embeddings()
        with layer.register_forward_pre_hook(capture) if self.chunks_head else nullcontext():
            yield captured

    def _media_inputs(
        self, prompt: Rendered, rows: int
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the processor's ids, attention mask and media inputs, repeated for each row."""
        assert self.processor is not None
        inputs = {
            name: torch.cat([value] * rows).to(self.model.device)
            for name, value in model_inputs(prompt, self.processor).items()
        }
        return inputs.pop("input_ids"), inputs.pop("attention_mask"), inputs

    def generate(
        self,
        prompts: Sequence[Rendered],
        count: int,
        sampler: TokenSampler,
        to_score: Completions = (),
    ) -> TokenLogprobs | None:
        """Run the model until the token sampler is done, and return the log-probs of `to_score`."""
        if prompts[0].media:
            [prompt] = prompts
            ids, mask, media = self._media_inputs(prompt, count)
        else:
            rows = [prompt.tokens for prompt in prompts for _ in range(count)]
            (ids, mask), media = pad_left(rows, self.model.device), {}
        going = True

        def impose(_: Tensor, logits: Tensor) -> Tensor:
            """Leave `generate` no choice but the token sampler's, so it only runs the model."""
            nonlocal going
            going = going and sampler.choose(logits[sampler.row_indices])
            return torch.zeros_like(logits).scatter_(
                1, sampler.tokens[:, sampler.step - 1, None], 1
            )

        def done(written: Tensor, *_: Any, **__: Any) -> Tensor:
            return written.new_full((len(written),), not going, dtype=torch.bool)

        generate_greedily(
            self.model,
            ids,
            mask,
            sampler.limit,
            (),
            logits_processor=LogitsProcessorList([impose]),
            stopping_criteria=StoppingCriteriaList([done]),
            **media,
        )
        return self.compute_logprobs(prompts, to_score, 1.0) if to_score else None
