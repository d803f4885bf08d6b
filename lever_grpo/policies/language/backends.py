"""The two ways to run a language model, and the check that decides between them in every run."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from lever_grpo.data.chat.conversations import chat_row
from lever_grpo.data.pictures import picture_of
from lever_grpo.models.onednn_linear import use_onednn
from lever_grpo.policies.language.attention import attention_windows
from lever_grpo.policies.language.decoding.token_sampler import TokenSampler, plain_decoding
from lever_grpo.policies.language.head import Head, TokenLogprobs
from lever_grpo.policies.language.hf_backend import HFBackend
from lever_grpo.policies.language.packed_backend import ATTENTION, PackedBackend
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Completions, Rendered
from lever_grpo.runtime import console

_PROBE_TOKENS = 4
_MODEL_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AttributeError, KeyError)


class Backend(Protocol):
    """A way to run the model: `PackedBackend` is the fast path, and `HFBackend` the plain one."""

    head: Head
    batches_media: bool  # whether prompts with media can share a pass
    chunks_head: bool  # whether logits are computed a chunk at a time, and not all at once
    shares_prompts: bool  # whether a prompt is computed once for all of its completions

    def pin_media(self, prompts: Sequence[Rendered]) -> None:
        """Keep what is computed of these prompts' media in the cache, for the coming update."""

    def caching_prefixes(self) -> AbstractContextManager[None]:
        """Keep what `generate` computes within the block, for later prompts that begin with it."""

    def compute_logprobs(
        self,
        prompts: Sequence[Rendered],
        completions: Completions,
        temperature: float,
        one_pass: bool = False,
    ) -> TokenLogprobs:
        """Return the log-prob and entropy at every token of each prompt's completions.

        `one_pass` runs the model's layers just once, as sharding needs, even if that means padding.
        """

    def generate(
        self,
        prompts: Sequence[Rendered],
        count: int,
        sampler: TokenSampler,
        to_score: Completions = (),
    ) -> TokenLogprobs | None:
        """Run the model until the token sampler is done. Its row i belongs to prompt i // count.

        If there are completions in `to_score`, return their log-probs, computed on the way.
        """


def batches_for(backend: Backend, prompts: Sequence[Rendered], size: int) -> Iterator[slice]:
    """Cut the prompts into batches of `size`, or of one if the backend can't batch their media."""
    size = size if backend.batches_media or not any(prompt.media for prompt in prompts) else 1
    return (slice(start, start + size) for start in range(0, len(prompts), size))


def choose_backend(head: Head, renderer: Renderer, attention: str, is_float32: bool) -> Backend:
    """Return the fast backend if it gives the model's own log-probs, or else the plain one."""
    model, plain = head.model, HFBackend(head, renderer)
    original_attention = model.config._attn_implementation
    tolerance = 1e-3 if is_float32 else 0.15
    reason = _reason_for_plain(model, renderer, attention)
    reason = reason or _disagreement(PackedBackend(head, renderer), plain, renderer, tolerance)
    if reason is None:
        console.say("Taking the fast path: each prompt is computed once for its group.")
        use_onednn(model)
        return PackedBackend(head, renderer)
    if model.config._attn_implementation != original_attention:
        model.set_attn_implementation(original_attention)
    console.say(f"Taking the plain, slower path: {reason}.")
    plain.chunks_head = _head_is_right(plain, _probe_prompts(renderer)[1], tolerance)
    return plain


def assume_backend(head: Head, renderer: Renderer, attention: str) -> Backend:
    """Return the backend that `choose_backend` would, for a model that has no weights to check."""
    if _reason_for_plain(head.model, renderer, attention) is None:
        head.model.set_attn_implementation(ATTENTION)
        return PackedBackend(head, renderer)
    plain = HFBackend(head, renderer)
    plain.chunks_head = True
    return plain


def _reason_for_plain(model: Any, renderer: Renderer, attention: str) -> str | None:
    """Say why a model can't take the fast path, as far as can be told without running it."""
    if attention != "shared":
        return f"execution.attention={attention}"
    if attention_windows(model.config) is None:
        return "the model has layers other than full and sliding-window attention"
    if renderer.processor and not renderer.processor.family.supports_packing:
        return "the fast one does not know this model's vision parts"
    return None


@torch.no_grad()
def _head_is_right(plain: HFBackend, prompt: Rendered, tolerance: float) -> bool:
    """Say whether the model's hidden states, put through `Head`, give its own log-probs."""
    results = []
    for plain.chunks_head in (False, True):
        try:
            results.append(plain.compute_logprobs([prompt], [[prompt.tokens]], 1.0).log_probs)
        except _MODEL_ERRORS:
            return False
    return bool((results[0] - results[1]).abs().mean() < tolerance)


@torch.no_grad()
def _disagreement(
    packed: PackedBackend, plain: HFBackend, renderer: Renderer, tolerance: float
) -> str | None:
    """Say how the backends differ on a few tokens, or return None if they agree.

    The model is left with the packed backend's attention.
    """
    model, prompts = packed.model, _probe_prompts(renderer)
    original_attention = model.config._attn_implementation
    uniforms = torch.from_numpy(np.random.default_rng(0).random((4, _PROBE_TOKENS)))
    settings, tuning = plain_decoding(_PROBE_TOKENS, _PROBE_TOKENS), packed.head.tuning
    token_sampler = TokenSampler(settings, renderer, len(uniforms), uniforms, tuning, model.device)
    try:
        model.set_attn_implementation(ATTENTION)
        packed.generate(prompts, 2, token_sampler)
        rollouts = token_sampler.rollouts()
        completions = [[rollout.actions for rollout in rollouts[i : i + 2]] for i in (0, 2)]
        computed = packed.compute_logprobs(prompts, completions, 1.0).log_probs.cpu()
    except torch.OutOfMemoryError:
        raise
    except _MODEL_ERRORS as error:
        return f"the model does not run with shared attention ({str(error).splitlines()[0][:100]})"
    model.set_attn_implementation(original_attention)
    truth = plain.compute_logprobs(prompts, completions, 1.0).log_probs.cpu()
    model.set_attn_implementation(ATTENTION)
    sampled = torch.tensor([value for rollout in rollouts for value in rollout.policy_log_probs])
    gap = float(torch.stack([computed - truth, sampled - truth]).abs().mean(1).max())
    return None if gap < tolerance else f"its log-probs differ by {gap:.2g} under shared attention"


def _probe_prompts(renderer: Renderer) -> list[Rendered]:
    """Make two short prompts that begin alike. For a vision model, the first has an image."""
    a, b, c, *rest = [token for token in range(5, 14) if token not in renderer.placeholder_ids]
    prompts = [Rendered(tokens=(a, b, *rest)), Rendered(tokens=(a, b, c))]
    if renderer.processor:
        image = picture_of(Image.linear_gradient("L").resize((112, 56)))
        row = chat_row("What is this?", media=(image,))
        prompts[0] = renderer.render(row.prompt, row.media)
    return prompts
