"""How much one pass may hold, and how that shrinks after the device has run out of memory."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.schema import Config
from lever_grpo.core.rollouts import Example, Group, Rollout
from lever_grpo.errors import UserError

Phase = Literal["sampling", "update"]

_MAX_HALVINGS = 30
_MAX_PAGES_OF_A_ROW = 2**14  # a million tokens on a GPU
_READER_ROWS, _READER_PAGES, _READER_PASS_TOKENS = 128, 2**20, 4096


@dataclass(frozen=True)
class MicroBatchLimit:
    """What one training pass may hold: a number of rollouts, or else costs that add up to 1."""

    rollouts: int | None = None
    prompt_cost: Callable[[Any], float] = lambda example: 0.0  # paid once in each pass
    rollout_cost: Callable[[Any, Rollout], float] = lambda example, rollout: 0.0
    # The work of each of a group's rollouts, by which ranks share a step. Memory never changes it.
    tokens: Callable[[Group], list[float]] = lambda group: [1.0] * len(group.rollouts)


@dataclass(frozen=True)
class SamplingLimits:
    """What the local engine may hold at once."""

    rows: int
    pages: int
    pass_tokens: int  # in one pass over prompts
    # For a model that can't use pages: the rows that fit, if the longest prompt has this length.
    rows_of_a_wave: Callable[[int], int] = field(compare=False)

    @property
    def pages_of_a_row(self) -> int:
        """The width of a page table that can't grow, which a CUDA graph's can't."""
        return min(self.pages, _MAX_PAGES_OF_A_ROW)


class MemoryPlan:
    """The plan of a policy whose batches are sized by the settings alone."""

    advice = "Try a smaller reader, selector.pool_size or selector.width, or a larger device."
    budget = 0.0  # bytes, for a plan that has one

    def __init__(self) -> None:
        self.halvings: dict[Phase, int] = {"sampling": 0, "update": 0}

    def micro_batch_limit(self, groups: Sequence[Group], size: int | None) -> MicroBatchLimit:
        """Return the limit for this step's passes. `size` is `optimizer.micro_batch_size`."""
        size = size or sum(len(group.rollouts) for group in groups)
        return MicroBatchLimit(max(size >> self.halvings["update"], 1))

    def sampling_limits(self) -> SamplingLimits:
        """Return the limits for generating with a model that is not trained, such as a reader."""
        rows = max(_READER_ROWS >> self.halvings["sampling"], 1)
        tokens = _READER_PASS_TOKENS * rows // _READER_ROWS
        return SamplingLimits(rows, _READER_PAGES, tokens, lambda length: rows)

    def recomputes(
        self, examples: Sequence[Example], rollouts: Sequence[Sequence[Rollout]]
    ) -> bool:
        """Say whether a pass over these rollouts needs activation checkpointing."""
        return False

    def shrink(self, phase: Phase, describe_work: Callable[[], object]) -> None:
        """Free cached memory, and halve a phase's batches until `describe_work` says they differ.

        Raise a `UserError` if the work is as small as it can be.
        """
        gc.collect()
        torch.cuda.empty_cache()
        failed = describe_work()
        while describe_work() == failed:
            if self.halvings[phase] >= _MAX_HALVINGS:
                raise UserError(f"The {phase} ran out of memory on a single sample. {self.advice}")
            self.halvings[phase] += 1


def advice_for(config: Config) -> str:
    """Say which of this config's settings would lower its need for memory."""
    if not isinstance(config, LanguageConfig):
        return MemoryPlan.advice
    lora, is_sharded = config.lora.r > 0, config.trainer.strategy in ("fsdp", "deepspeed")
    changes = {
        "execution.gradient_checkpointing=null": config.execution.gradient_checkpointing is False,
        "lora.r=16": not lora,
        "trainer=fsdp on several devices": not lora and not is_sharded,
        "model.dtype=bfloat16": config.model.dtype == "float32",
        "model.quantization=nf4": lora and not is_sharded and not config.model.quantization,
        "a lower sampling.max_new_tokens or chat.max_prompt_tokens": True,
    }
    return f"Try {', '.join(filter(changes.get, changes))}, a smaller model or a larger device."


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an error is a failed allocation, on a GPU or a CPU."""
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
