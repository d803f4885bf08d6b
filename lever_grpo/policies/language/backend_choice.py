"""The check that decides in every run between the two ways to run a language model."""

from typing import Any

import torch

from lever_grpo.models.flash_kernels import FlashKernel
from lever_grpo.models.onednn_linear import use_onednn
from lever_grpo.models.precision import Precision, tolerance_for
from lever_grpo.policies.language.attention import attention_windows
from lever_grpo.policies.language.backend import Backend
from lever_grpo.policies.language.head import Head
from lever_grpo.policies.language.hf_backend import HFBackend
from lever_grpo.policies.language.kernel_checks import checked_flash
from lever_grpo.policies.language.packed_backend import ATTENTION, PackedBackend
from lever_grpo.policies.language.probes import probe_prompts, probe_text
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.runtime import console

_MODEL_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AttributeError, KeyError)


def choose_backend(head: Head, renderer: Renderer, attention: str, precision: Precision) -> Backend:
    """Return the fast backend if it gives the model's own log-probs, or else the plain one."""
    model = head.model
    plain = HFBackend(head, renderer, precision)
    original_attention = model.config._attn_implementation
    reason = _reason_for_plain(model, renderer, attention)
    if reason is None:
        packed = PackedBackend(head, renderer, precision)
        packed.flash = checked_flash(head, precision.update)
        with packed.unmixed(), plain.unmixed():
            reason = _disagreement(packed, plain)
    if reason is None:
        console.say("Taking the fast path: each prompt is computed once for its group.")
        use_onednn(model)
        return packed
    if model.config._attn_implementation != original_attention:
        model.set_attn_implementation(original_attention)
    console.say(f"Taking the plain, slower path: {reason}.")
    plain.chunks_head = _head_is_right(plain)
    return plain


def assume_backend(head: Head, renderer: Renderer, attention: str, precision: Precision) -> Backend:
    """Return the backend that `choose_backend` would, for a model that has no weights to check."""
    if _reason_for_plain(head.model, renderer, attention) is None:
        head.model.set_attn_implementation(ATTENTION)
        packed = PackedBackend(head, renderer, precision)
        has_flash = not head.tuning.is_gpu or precision.update != torch.float32
        packed.flash = FlashKernel if has_flash else None
        return packed
    plain = HFBackend(head, renderer, precision)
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
def _head_is_right(plain: HFBackend) -> bool:
    """Say whether the model's hidden states, put through `Head`, give its own log-probs."""
    prompt = probe_prompts(plain.renderer)[1]
    results = []
    for plain.chunks_head in (False, True):
        try:
            results.append(plain.compute_logprobs([prompt], [[prompt.tokens]], 1.0).log_probs)
        except _MODEL_ERRORS:
            return False
    return bool((results[0] - results[1]).abs().mean() < tolerance_for(plain.precision.update))


@torch.no_grad()
def _disagreement(packed: PackedBackend, plain: HFBackend) -> str | None:
    """Say how the backends differ on a few tokens, or return None if they agree.

    The model is left with the packed backend's attention.
    """
    prompts = probe_prompts(packed.renderer)
    text = probe_text(packed.renderer, 12)
    completions = [[text[3:], text[:7]] for _ in prompts]
    truth = plain.compute_logprobs(prompts, completions, 1.0).log_probs
    try:
        packed.model.set_attn_implementation(ATTENTION)
        computed = packed.compute_logprobs(prompts, completions, 1.0).log_probs
    except torch.OutOfMemoryError:
        raise
    except _MODEL_ERRORS as error:
        return f"the model does not run with shared attention ({console.first_line(error)})"
    gap = float((computed - truth).abs().mean())
    is_rounding = gap < tolerance_for(packed.precision.update)
    return None if is_rounding else f"its log-probs differ by {gap:.2g} under shared attention"
