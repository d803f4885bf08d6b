"""Choosing the fastest way to decode that gives the model's own log-probs, on its first use."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from lever_grpo.config.language import Decoding
from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.local.decoders import Decoder, PagedDecoder, WaveDecoder
from lever_grpo.engine.local.draw import Draw
from lever_grpo.engine.local.model_runner import ModelRunner
from lever_grpo.engine.protocol import Request
from lever_grpo.errors import UserError
from lever_grpo.models.precision import tolerance_for
from lever_grpo.policies.language.backend import Backend
from lever_grpo.policies.language.hf_backend import HFBackend
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.policies.language.probes import probe_prompts, probe_text
from lever_grpo.policies.memory_plan import SamplingLimits, is_out_of_memory
from lever_grpo.rendering.context import Context
from lever_grpo.rendering.tokens import Rendered
from lever_grpo.runtime import console

Answer = Callable[[Decoder, list[Request[Rendered]]], list[list[Rollout]]]

_PROBE_TOKENS = 4


def choose_decoder(
    backend: Backend,
    settings: Decoding,
    limits: SamplingLimits,
    records: bool,
    compiles: bool,
    answer: Answer,
) -> Decoder:
    """Return the first decoder that answers a few requests rightly, and say if it is a slower one.

    `records` and `compiles` allow CUDA graphs and compiled layers.
    """
    looks_at_values = not backend.head.tuning.is_gpu
    draw = Draw(settings, backend.renderer, backend.model.device, looks_at_values)
    problem = None

    def chosen(decoder: Decoder, lacking: str) -> Decoder:
        if problem:
            console.say(f"Sampling more slowly, without {lacking}: {problem}.")
        return decoder

    if isinstance(backend, PackedBackend):
        for lacking, make_runner in _runners(backend.head.tuning.has_triton, records, compiles):
            try:
                decoder = PagedDecoder(make_runner(backend, draw, limits))
                with backend.unmixed():
                    _check(backend, partial(answer, decoder))
            except UserError:
                raise
            except Exception as error:  # compilers have errors of many kinds
                if is_out_of_memory(error):
                    raise
                problem = console.first_line(error)
            else:
                return chosen(decoder, lacking)
    plain = HFBackend(backend.head, backend.renderer, backend.precision)
    return chosen(WaveDecoder(plain, draw, limits), lacking="pages")


def _runners(
    has_triton: bool, records: bool, compiles: bool
) -> Iterator[tuple[str, Callable[..., ModelRunner]]]:
    """Yield the model runners from the fastest on, each with what it lacks of the one before."""

    def on_gpu(*arguments: Any, **options: Any) -> ModelRunner:
        from lever_grpo.engine.local.gpu_runner import GpuRunner  # which needs Triton

        return GpuRunner(*arguments, **options)

    if has_triton:
        if records and compiles:
            yield "", partial(on_gpu, records=True, compiles=True)
        if records:
            yield "compiled layers", partial(on_gpu, records=True, compiles=False)
        yield "CUDA graphs", partial(on_gpu, records=False, compiles=False)
    yield "the Triton kernel", ModelRunner


def _check(
    backend: PackedBackend, answer: Callable[[list[Request[Rendered]]], list[list[Rollout]]]
) -> None:
    """Raise `ValueError` unless a decoder's log-probs are the backend's.

    The backend has been checked against the model's own forward pass.
    """
    page_size = backend.head.tuning.page_size
    prompts = probe_prompts(backend.renderer)
    text = probe_text(backend.renderer, page_size + _PROBE_TOKENS)
    prompts[-1] = Rendered(tokens=text[: page_size - 2])  # so that its reply goes on to a new page
    short = [replace(Context.of(prompt), max_new_tokens=_PROBE_TOKENS) for prompt in prompts]
    groups = answer([Request(prompt, seed=0, to_score=[text[:_PROBE_TOKENS]]) for prompt in short])
    completions = [[rollout.actions for rollout in group] for group in groups]
    truth = backend.compute_logprobs(prompts, completions, 1.0).log_probs.cpu()
    sampled = torch.tensor([x for rollout in chain(*groups) for x in rollout.policy_log_probs])
    gap = float((sampled - truth).abs().mean())
    # Weights that are not finite are no decoder's fault, and the doctor will name them.
    if truth.isfinite().all() and not gap < tolerance_for(backend.precision.update):
        raise ValueError(f"the log-probs differed from the model's by {gap:.2g}")
