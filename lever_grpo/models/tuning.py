"""The sizes and techniques that suit each kind of device. None changes a result beyond rounding."""

from dataclasses import dataclass, replace

import torch

CACHE_GROWTH = 1.25  # the KV cache may be this much larger than the pages in use


@dataclass(frozen=True)
class DeviceTuning:
    """How work is cut up for one kind of device."""

    is_gpu: bool
    has_triton: bool  # whether decoding takes the kernel, and may be compiled and recorded
    page_size: int  # tokens
    logits_at_once: int  # values in one chunk of the head
    queries_at_once: int  # in one call of attention that needs a mask
    steps_between_checks: int  # for finished rows. Each check makes a GPU wait for the host
    min_pass_tokens: int  # below this, recomputing activations is faster than a smaller pass
    max_pass_tokens: int  # above this, a larger pass is no faster
    max_sampled_rows: int
    max_rows_ahead: int  # when several steps are sampled at once, and most of their rows end early
    process_bytes: float  # Python and its libraries, or CUDA's context and workspaces
    usable_share: float  # of the memory; the allocator loses some of the rest between tensors


CPU = DeviceTuning(
    is_gpu=False,
    has_triton=False,
    page_size=16,
    logits_at_once=6 * 2**20,  # a CPU is fastest within its caches
    queries_at_once=256,
    steps_between_checks=1,
    min_pass_tokens=256,
    max_pass_tokens=1280,
    max_sampled_rows=64,
    max_rows_ahead=256,
    process_bytes=1.0e9,
    usable_share=0.9,
)
GPU = DeviceTuning(
    is_gpu=True,
    has_triton=False,
    page_size=64,
    logits_at_once=2**27,
    queries_at_once=1024,
    steps_between_checks=16,
    min_pass_tokens=2048,
    max_pass_tokens=32768,
    max_sampled_rows=512,
    max_rows_ahead=512,
    process_bytes=1.0e9,
    usable_share=0.9,
)


def tuning_for(device: torch.device) -> DeviceTuning:
    """Return the tuning for a CPU, or the one for any other device."""
    if device.type == "cuda":
        return replace(GPU, has_triton=True)
    return CPU if device.type == "cpu" else GPU
