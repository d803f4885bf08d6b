"""Trying FlashAttention and the compiler on a run's own device, before it relies on them."""

import torch
from torch import Tensor

from lever_grpo.models.flash_kernels import CpuFlashKernel, FlashKernel
from lever_grpo.models.layer_passes import checkpointing, compiling
from lever_grpo.models.layers import decoder_blocks
from lever_grpo.models.precision import tolerance_for
from lever_grpo.policies.language.attention import head_counts
from lever_grpo.policies.language.backend import Backend
from lever_grpo.policies.language.head import Head
from lever_grpo.policies.language.media_encoder import ExpandedPrompts
from lever_grpo.policies.language.packing import Packing
from lever_grpo.policies.language.probes import probe_text
from lever_grpo.policies.language.shared_attention import SharedAttention
from lever_grpo.policies.memory_plan import is_out_of_memory
from lever_grpo.rendering.tokens import Rendered
from lever_grpo.runtime import console

_TOLERANCE = 0.03  # of the relative error in half precision


def checked_flash(head: Head, dtype: torch.dtype) -> type[FlashKernel] | None:
    """Return the device's FlashAttention if it gives plain attention's results, or say why not.

    CUDA has it for half precision alone, so there is nothing to say of float32.
    """
    device = head.model.device
    if device.type != "cpu" and (device.type != "cuda" or dtype == torch.float32):
        return None
    kernel = CpuFlashKernel if device.type == "cpu" else FlashKernel
    width = head_counts(head.model.config)[2]
    prompts = [Rendered(tokens=tokens) for tokens in [(1, 2, 3), (1, 2, 4, 5), (6,) * 70]]
    completions = [[(7,) * length for length in group] for group in [(9, 1, 140), (1,), (2, 5)]]
    packing = Packing(ExpandedPrompts.of_text(prompts), completions, device)
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(packing.tokens), heads, width) for heads in (4, 2, 2, 4)]
    *inputs, of_output = (torch.randn(x, generator=generator).to(device, dtype) for x in shapes)

    @torch.enable_grad()
    def results(flash: type[FlashKernel] | None) -> list[Tensor]:
        states = [tensor.clone().requires_grad_() for tensor in inputs]
        layout = SharedAttention(packing, [None], head.tuning, flash)
        output = layout.attend(0, states[0], states[1], states[2], width**-0.5)
        return [
            x.float() for x in (output.detach(), *torch.autograd.grad(output, states, of_output))
        ]

    try:
        pairs = list(zip(results(kernel), results(None), strict=True))
    except (RuntimeError, TypeError) as error:
        problem = console.first_line(error)
    else:
        if all((ours - plain).norm() < _TOLERANCE * plain.norm() for ours, plain in pairs):
            return kernel
        problem = "it differed from plain attention"
    console.say(f"Training more slowly, without FlashAttention: {problem}.")
    return None


def compile_if_right(backend: Backend) -> None:
    """Have a backend's layers and head run compiled, unless that fails or changes its log-probs.

    The trial has as many tokens as a real pass, since kernels are tuned to the first sizes seen.
    """
    head, layers = backend.head, decoder_blocks(backend.model)
    length = head.tuning.min_pass_tokens // 8
    tokens = probe_text(backend.renderer, length + 8)
    # The row's length is odd, so that the compiler can't take it for one of the model's widths.
    arguments = [Rendered(tokens=tokens[:3])], [[tokens[i : i + length] for i in range(8)]], 1.0
    with torch.no_grad():
        truth = backend.compute_logprobs(*arguments).log_probs
    head.is_compiled = True
    try:
        for has_gradient in (False, True):
            with torch.set_grad_enabled(has_gradient), compiling(layers), checkpointing(layers):
                log_probs = backend.compute_logprobs(*arguments).log_probs.detach()
            gap = float((log_probs - truth).abs().mean())
            if truth.isfinite().all() and not gap < tolerance_for(backend.precision.update):
                raise ValueError(f"the log-probs differed from the model's by {gap:.2g}")
    except Exception as error:  # compilers have errors of many kinds
        head.is_compiled = False
        if is_out_of_memory(error):
            raise
        console.say(f"Training more slowly, without compiled layers: {console.first_line(error)}.")
    else:
        backend.compiled_layers = layers
