"""The plain path: one row for each completion, through the model's own forward.

It serves the models that the fast path can't, and the fast path is checked against it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, StoppingCriteriaList

from lever_grpo.models.pretrained import generate_greedily, pad_left
from lever_grpo.policies.language.attention import length_buckets
from lever_grpo.policies.language.backend import Backend
from lever_grpo.rendering.context import model_inputs
from lever_grpo.rendering.tokens import Completions, Rendered, Tokens


class HFBackend(Backend):
    """Runs a model through transformers' own forward and `generate`."""

    batches_media = False  # a prompt with media goes alone, as the processor gives it
    shares_prompts = False
    chunks_head = False  # true once `Head` is known to give the model's own logits

    def _predicting_states(
        self, prompts: Sequence[Rendered], completions: Completions, one_pass: bool
    ) -> Tensor:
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
        return torch.cat([states[index] for index in range(len(rows))])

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
        processor = self.renderer.processor
        assert processor is not None
        inputs = {
            name: torch.cat([value] * rows).to(self.model.device)
            for name, value in model_inputs(prompt, processor).items()
        }
        return inputs.pop("input_ids"), inputs.pop("attention_mask"), inputs

    def generate(
        self, prompts: Sequence[Rendered], limit: int, choose: Callable[[Tensor], Tensor | None]
    ) -> None:
        """Run the model over a row for each prompt, for up to `limit` tokens.

        `choose` gets each step's logits, [rows, vocabulary], and returns the tokens, [rows, 1], or
        None to end. If a prompt has media, all rows have to have that same prompt.
        """
        if prompts[0].media:
            ids, mask, media = self._media_inputs(prompts[0], len(prompts))
        else:
            ids, mask = pad_left([prompt.tokens for prompt in prompts], self.model.device)
            media = {}
        has_ended = False

        def impose(_: Tensor, logits: Tensor) -> Tensor:
            """Leave `generate` no choice, so that it only runs the model."""
            nonlocal has_ended
            tokens = None if has_ended else choose(logits)
            has_ended = tokens is None
            return logits if tokens is None else torch.zeros_like(logits).scatter_(1, tokens, 1)

        def is_done(written: Tensor, *_: Any, **__: Any) -> Tensor:
            return written.new_full((len(written),), has_ended, dtype=torch.bool)

        generate_greedily(
            self.model,
            ids,
            mask,
            limit,
            (),
            logits_processor=LogitsProcessorList([impose]),
            stopping_criteria=StoppingCriteriaList([is_done]),
            **media,
        )
