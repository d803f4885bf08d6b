"""Choosing the fastest way to decode that gives the model's own log-probs, on its first use."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.local.decoders import Decoder, PagedDecoder, WaveDecoder
from lever_grpo.engine.local.draw import Draw
from lever_grpo.engine.local.model_runner import ModelRunner
from lever_grpo.engine.protocol import Request
from lever_grpo.errors import UserError
from lever_grpo.policies.language.backend import Backend
from lever_grpo.policies.language.backend_choice import probe_prompts, tolerance_for
from lever_grpo.policies.language.hf_backend import HFBackend
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.policies.memory_plan import SamplingLimits, is_out_of_memory
from lever_grpo.rendering.context import Context
from lever_grpo.rendering.tokens import Rendered
from lever_grpo.runtime import console

Path = Callable[[SamplingLimits], Decoder]
Answer = Callable[[Path, list[Request[Rendered]]], list[list[Rollout]]]

_PROBE_TOKENS = 4


def choose_path(
    backend: Backend, draw: Draw, records: bool, compiles: bool, answer: Answer
) -> Path:
    """Return the first path that answers a few requests rightly, and say if it is a slower one.

    `records` and `compiles` allow CUDA graphs and compiled layers.
    """
    plain = HFBackend(backend.head, backend.renderer, backend.compute_dtype)
    waves: Path = partial(WaveDecoder, plain, draw)
    if not isinstance(backend, PackedBackend):
        return waves
    problem = None
    for lacking, path in _paged_paths(backend, draw, records, compiles):  # noqa: B007
        failure = _problem(backend, partial(answer, path))
        if failure is None:
            break
        problem = failure
    else:
        lacking, path = "pages", waves
    if problem:
        console.say(f"Sampling more slowly, without {lacking}: {problem}.")
    return path


def _paged_paths(
    backend: PackedBackend, draw: Draw, records: bool, compiles: bool
) -> Iterator[tuple[str, Path]]:
    """Yield the paths from the fastest on, each with what it lacks of the one before."""

    def on_gpu(limits: SamplingLimits, records: bool, compiles: bool) -> Decoder:
        from lever_grpo.engine.local.gpu_runner import GpuRunner  # which needs Triton

        return PagedDecoder(GpuRunner(backend, draw, limits, records, compiles))

    if backend.head.tuning.has_triton:
        if records and compiles:
            yield "", partial(on_gpu, records=True, compiles=True)
        if records:
            yield "compiled layers", partial(on_gpu, records=True, compiles=False)
        yield "CUDA graphs", partial(on_gpu, records=False, compiles=False)
    yield "the Triton kernel", lambda limits: PagedDecoder(ModelRunner(backend, draw, limits))


def _problem(
    backend: PackedBackend, answer: Callable[[list[Request[Rendered]]], list[list[Rollout]]]
) -> str | None:
    """Say what is wrong with a path's answers, if anything.

    The backend that judges them has been checked against the model's own forward pass.
    """
    prompts = probe_prompts(backend.renderer)
    tokens = prompts[-1].tokens * backend.head.tuning.page_size
    # This one's reply crosses from one page to the next.
    prompts[-1] = Rendered(tokens=tokens[: backend.head.tuning.page_size - _PROBE_TOKENS // 2])
    short = [replace(Context.of(prompt), max_new_tokens=_PROBE_TOKENS) for prompt in prompts]
    try:
        groups = answer([Request(x, seed=0, to_score=[tokens[:_PROBE_TOKENS]]) for x in short])
    except UserError:
        raise
    except Exception as error:  # compilers have errors of many kinds
        if is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {error}".splitlines()[0][:120].rstrip(".:")
    completions = [[rollout.actions for rollout in group] for group in groups]
    with backend.autocast():
        truth = backend.compute_logprobs(prompts, completions, 1.0).log_probs.cpu()
    sampled = torch.tensor([x for rollout in chain(*groups) for x in rollout.policy_log_probs])
    gap = float((sampled - truth).abs().mean())
    is_right = gap < tolerance_for(backend.compute_dtype) or not truth.isfinite().all()
    return None if is_right else f"the log-probs differed from the model's by {gap:.2g}"
