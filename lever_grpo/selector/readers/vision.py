"""A vision-language model as the reader. It runs on the local engine."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch

from lever_grpo.config.language import Chat, Decoding
from lever_grpo.config.media import Images
from lever_grpo.config.schema import LocalModel
from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine import protocol as engine
from lever_grpo.engine.local.sampler import LocalSampler
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.models.precision import Precision, choose_dtype
from lever_grpo.models.tuning import tuning_for
from lever_grpo.policies.language.backend_choice import choose_backend
from lever_grpo.policies.language.head import Head
from lever_grpo.policies.memory_plan import MemoryPlan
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
        self.decoding = Decoding(
            temperature=1,
            top_p=1,
            min_new_tokens=0,
            max_new_tokens=max_new_tokens,
            presence_penalty=0,
            frequency_penalty=0,
            stop=["\n"],
            batch_size=None,
        )
        self.device = device
        self.dtype = choose_dtype(settings.dtype, device)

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
        for first in range(0, len(order), _PROMPTS_AT_ONCE):
            batch = order[first : first + _PROMPTS_AT_ONCE]
            answers = self._sampler.answer(self._engine_request(requests[i]) for i in batch)
            on_readings(dict(zip(batch, map(self._reading, answers), strict=True)))

    def _engine_request(self, request: Request) -> engine.Request[Rendered]:
        prompt = self.renderer.render_without_template(request.pieces, request.images)
        return engine.Request(prompt, to_score=self.tokens.tokenize(request).answers)

    def _reading(self, rollouts: list[Rollout]) -> Reading:
        """Return the greedy rollout's first line, and the summed probability of the scored ones."""
        greedy, *answers = rollouts
        probability = sum(math.exp(sum(answer.policy_log_probs)) for answer in answers)
        text = self.renderer.decode_completion(greedy.actions)
        return Reading(first_line(text), min(probability, 1.0))

    @cached_property
    def _sampler(self) -> LocalSampler:
        """The engine over the frozen model."""
        model = pretrained.load(
            "AutoModelForImageTextToText",
            self.settings.name,
            dtype=self.dtype,
            trust_remote_code=self.settings.trust_remote_code,
        )
        model = model.to(self.device).eval().requires_grad_(False)
        head = Head(model, tuning_for(self.device), trains_entropy=False)
        backend = choose_backend(head, self.renderer, "shared", Precision(self.dtype, self.dtype))
        return LocalSampler(backend, self.decoding, MemoryPlan())
