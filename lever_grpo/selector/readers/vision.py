"""A vision-language model as the reader. It runs on the language policy's backends."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, islice

import torch

from lever_grpo.config.language import Chat
from lever_grpo.config.media import Images
from lever_grpo.config.schema import LocalModel
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.models.tuning import tuning_for
from lever_grpo.policies.language.backends import Backend, batches_for, choose_backend
from lever_grpo.policies.language.decoding.token_sampler import TokenSampler, plain_decoding
from lever_grpo.policies.language.head import Head
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.source import is_vlm, load_renderer
from lever_grpo.rendering.tokens import Rendered
from lever_grpo.selector.readers.local import ReaderTokenizer
from lever_grpo.selector.readers.protocol import OnReadings, Reading, Request, first_line

_PROMPTS_AT_ONCE = 32
_NO_CHAT = Chat(
    template=None,
    system=None,
    wrap_text=False,
    prerendered=False,
    arguments={},
    max_prompt_tokens=None,
)


def reader_renderer(settings: LocalModel, images: Images) -> Renderer:
    """Load the renderer of a vision-language reader, or refuse a model that reads only text."""
    name, trust = settings.name, settings.trust_remote_code
    hf_config = pretrained.load("AutoConfig", name, trust_remote_code=trust)
    if not is_vlm(hf_config, needs_media=True):
        raise UserError(
            f"The rows have images, and {name} reads text alone. Try model=smolvlm2_256m."
        )
    return load_renderer(name, name, hf_config, _NO_CHAT, images, trust)


class VisionReader:
    """A local vision-language model that answers prompts with images. It loads on first use."""

    def __init__(
        self,
        settings: LocalModel,
        renderer: Renderer,
        tokens: ReaderTokenizer,
        max_new_tokens: int,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.renderer = renderer
        self.tokens = tokens
        self.decoding = plain_decoding(0, max_new_tokens, stop="\n")
        self.device = device
        self.dtype = pretrained.choose_dtype(settings.dtype, device)

    @cached_property
    def identity(self) -> Mapping[str, object]:
        """The settings that affect the reader's answers, for the key of their cache."""
        assert self.renderer.processor is not None
        media = self.renderer.processor.settings
        return {
            "model": pretrained.identity(self.settings.name),
            "dtype": str(self.dtype),
            "max_new_tokens": self.decoding.max_new_tokens,
            "size": media.size or media.tiles or None,
        }

    def read(self, requests: Sequence[Request], on_readings: OnReadings) -> None:
        """Answer the requests in batches, and pass each one's readings to `on_readings`, by index.

        The requests are sorted by their images, so that prompts which begin alike are neighbours.
        """
        order = sorted(range(len(requests)), key=lambda i: [x.key for x in requests[i].images])
        prompts = [
            self.renderer.render_without_template(requests[i].pieces, requests[i].images)
            for i in order
        ]
        for batch in batches_for(self._backend, prompts, _PROMPTS_AT_ONCE):
            readings = self._read_batch(prompts[batch], [requests[i] for i in order[batch]])
            on_readings(dict(zip(order[batch], readings, strict=True)))

    @torch.no_grad()
    def _read_batch(self, prompts: list[Rendered], requests: list[Request]) -> list[Reading]:
        """Return each prompt's greedy first line, and the summed probability of its answers."""
        answers = [self.tokens.tokenize(request).answers for request in requests]
        token_sampler = TokenSampler(
            self.decoding, self.renderer, len(prompts), None, tuning_for(self.device), self.device
        )
        output = self._backend.generate(prompts, 1, token_sampler, answers)
        assert output is not None
        pieces = output.log_probs.cpu().split([len(answer) for answer in chain(*answers)])
        probabilities = (float(piece.sum().exp()) for piece in pieces)
        texts = [
            self.renderer.decode_completion(rollout.actions) for rollout in token_sampler.rollouts()
        ]
        return [
            Reading(first_line(text), min(sum(islice(probabilities, len(accepted))), 1.0))
            for text, accepted in zip(texts, answers, strict=True)
        ]

    @cached_property
    def _backend(self) -> Backend:
        """The frozen model, behind the backend that generates from it."""
        model = pretrained.load(
            "AutoModelForImageTextToText",
            self.settings.name,
            dtype=self.dtype,
            trust_remote_code=self.settings.trust_remote_code,
        )
        model = model.to(self.device).eval().requires_grad_(False)
        head = Head(model, tuning_for(self.device), trains_entropy=False)
        return choose_backend(head, self.renderer, "shared", self.dtype == torch.float32)
