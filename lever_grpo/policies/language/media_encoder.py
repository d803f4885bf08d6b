"""Media for the packed backend. Each is decoded once, and the frozen parts' output is cached."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lever_grpo.data.media import Medium
from lever_grpo.data.memory import MemoryCache
from lever_grpo.models.precision import autocast
from lever_grpo.models.vision.families import Inputs, Positions, part_of
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Rendered, Tokens


@dataclass(frozen=True)
class EncodedMedium:
    """An image or a clip, processed as far as the model's frozen parts take it, in host memory."""

    text: str  # what takes its placeholder's place
    inputs: Inputs  # with the pixels only if the tower trains
    states: Tensor | None  # the output of the last part that is frozen

    @property
    def size(self) -> int:
        """The number of bytes in its tensors."""
        tensors = [*self.inputs.values(), *([] if self.states is None else [self.states])]
        return sum(tensor.nbytes for tensor in tensors)


@dataclass(frozen=True)
class ExpandedPrompts:
    """Prompts as the text model reads them. A token -n stands for row n - 1 of `features`."""

    prompts: list[Tokens]
    positions: list[Positions]
    features: Tensor | None = None  # [placeholders, ..., hidden], with each medium in it once
    feature_keys: Sequence[Hashable] = ()  # for each of those rows, a name that outlasts the pass

    @classmethod
    def of_text(cls, prompts: Sequence[Rendered]) -> "ExpandedPrompts":
        """Return prompts that have no media."""
        tokens = [prompt.tokens for prompt in prompts]
        return cls(tokens, [[(position,) for position in range(len(x))] for x in tokens])


class MediaEncoder:
    """Turns the images and clips of prompts into features for the text model, with a cache."""

    def __init__(self, model: Any, renderer: Renderer, dtype: torch.dtype) -> None:
        assert renderer.processor is not None
        self.model = model
        self.renderer = renderer
        self.dtype = dtype  # of the frozen parts, whether sampling or an update first needs them
        self.processor = renderer.processor
        self.family = self.processor.family
        self.trained = {part_of(name) for name, w in model.named_parameters() if w.requires_grad}
        gigabytes = self.processor.settings.cache_gb
        self.cache = MemoryCache(self._encode, lambda encoded: encoded.size, gigabytes)

    def expand_placeholders(self, prompts: Sequence[Rendered]) -> ExpandedPrompts:
        """Expand each medium's placeholder to one token for each row of its features."""
        encoded = {medium: self.cache[medium] for prompt in prompts for medium in prompt.media}
        if not encoded:
            return ExpandedPrompts.of_text(prompts)
        features = {medium: self._features(encoded[medium]) for medium in encoded}
        rows, start = {}, 1
        for medium, states in features.items():
            rows[medium], start = torch.arange(start, start + len(states)), start + len(states)
        expanded, positions = [], []
        for prompt in prompts:
            texts = [[encoded[medium].text for medium in part.media] for part in prompt.parts]
            tokens = torch.cat([*map(self._expand, prompt.parts, texts)])
            inputs = [encoded[medium].inputs for medium in prompt.media]
            positions.append(self.family.positions(self.model, tokens, inputs))
            if prompt.media:
                is_placeholder = torch.isin(tokens, torch.tensor(self.renderer.placeholder_ids))
                tokens[is_placeholder] = -torch.cat([rows[medium] for medium in prompt.media])
            expanded.append(tuple(tokens.tolist()))
        keys = [(medium, row) for medium, states in features.items() for row in range(len(states))]
        return ExpandedPrompts(expanded, positions, torch.cat([*features.values()]), keys)

    def text_inputs(self, tokens: Tensor, features: Tensor) -> dict[str, Any]:
        """Return the text model's arguments for a packed row of expanded tokens, [1, row]."""
        embedded = self.model.get_input_embeddings()(tokens.clamp(min=0))
        by_token = features[(-1 - tokens).clamp(min=0)].to(embedded.dtype)
        return self.family.text_inputs(embedded, by_token, tokens < 0)

    def _expand(self, prompt: Rendered, texts: Sequence[str]) -> Tensor:
        """Return a prompt's tokens, [tokens], with these texts where the processor puts media."""
        if not prompt.media:
            return torch.tensor(prompt.tokens)
        kind = prompt.media[0].kind
        text = prompt.text.replace(self._replaced_text(kind), self.processor.placeholders[kind])
        bare = Rendered(tokens=prompt.tokens, media=prompt.media, text=text)
        return torch.tensor(self.renderer.expand(bare, texts))

    def _replaced_text(self, kind: str) -> str:
        """Return the text in a prompt that the processor replaces with a medium of this kind."""
        return self.family.replaced_text(self.processor.hf_processor, kind)

    @torch.no_grad()
    def _encode(self, medium: Medium) -> EncodedMedium:
        """Decode a medium, and run it through the vision tower and connector if they are frozen."""
        inputs = self.processor.inputs(self._replaced_text(medium.kind), [medium])
        text = self.renderer.decode(inputs.pop("input_ids")[0].tolist())
        if "vision" in self.trained:
            return EncodedMedium(text, {k: v for k, v in inputs.items() if "mask" not in k}, None)
        with autocast(self.model.device, self.dtype):
            states = self._tower(inputs)
            if "mlp" not in self.trained:
                states = self.family.run_connector(self.model, states)
        inputs = {name: tensor for name, tensor in inputs.items() if "pixel" not in name}
        return EncodedMedium(text, inputs, states.cpu())

    def _features(self, encoded: EncodedMedium) -> Tensor:
        """Run the trained parts that remain, and return features [placeholders, ..., hidden]."""
        if encoded.states is None:
            return self.family.run_connector(self.model, self._tower(encoded.inputs))
        states = encoded.states.to(self.model.device)
        return self.family.run_connector(self.model, states) if "mlp" in self.trained else states

    def _tower(self, inputs: Inputs) -> Tensor:
        """Run the vision tower on a medium's inputs."""
        on_device = {name: tensor.to(self.model.device) for name, tensor in inputs.items()}
        return self.family.run_tower(self.model, on_device)
