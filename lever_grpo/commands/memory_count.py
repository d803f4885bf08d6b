"""`doctor execution.memory_gb=N`: whether a config would fit a device, counted without weights."""

from typing import NamedTuple

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.errors import UserError
from lever_grpo.models import tuning
from lever_grpo.models.precision import training_precision
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.recipes.language import load_task
from lever_grpo.recipes.model_source import ModelSource
from lever_grpo.recipes.other_models import other_models_bytes
from lever_grpo.runtime import console
from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.training.memory.weightless import weightless_model
from lever_grpo.training.memory.worst_case import run_worst_case


class MemoryCount(NamedTuple):
    """The peak gigabytes of one rank in each phase, with the process's own."""

    gigabytes: dict[str, float]
    advice: str  # on how to need less


def count_memory(config: LanguageConfig, source: ModelSource, prompt_tokens: int) -> MemoryCount:
    """Count a run's peaks for a GPU, or under `trainer=cpu` for a CPU, on any machine."""
    is_gpu = config.trainer.accelerator != "cpu"
    setting = "bfloat16" if is_gpu and config.model.dtype == "auto" else config.model.dtype
    precision = training_precision(setting, torch.device("cpu"), source.hf_config)
    other_models = other_models_bytes(config, is_gpu)
    with weightless_model(config, source.hf_config, source.is_vlm, precision.weights) as model:
        device = tuning.GPU if is_gpu else tuning.CPU
        policy = LanguagePolicy(model, source.renderer, config, precision)
        policy.calibrate(device, verify=False)
        policy.memory.overhead += other_models
        peaks = run_worst_case(policy, TrainStrategy(policy, config), config, prompt_tokens)
    plan = policy.memory
    gigabytes = {phase: (peak + plan.uncounted(phase)) / 1e9 for phase, peak in peaks.items()}
    return MemoryCount(gigabytes, plan.advice)


def report_memory(config: LanguageConfig) -> None:
    """Print the counted peaks, or raise a `UserError` if they pass `execution.memory_gb`."""
    source, task = load_task(config, torch.device("cpu"))
    prompt, limit = task.longest_prompt, config.sampling.max_new_tokens
    gigabytes, advice = count_memory(config, source, prompt)
    device = "a CPU" if config.trainer.accelerator == "cpu" else "a GPU"
    peaks = (
        f"On {device}, with prompts of {prompt:,} tokens and completions of {limit:,}, sampling "
        f"takes {gigabytes['sampling']:.1f} GB and the update {gigabytes['update']:.1f} GB."
    )
    if max(gigabytes.values()) > (budget := config.execution.memory_gb or 0):
        raise UserError(
            f"The run does not fit {budget:g} GB. {peaks} {_fixed_sizes(config)}{advice}"
        )
    console.say(
        f"The run fits {budget:g} GB. {peaks}\nThat is counted in a dry run. For the doctor's "
        "checks and a time, run it on the device itself, without execution.memory_gb."
    )


def _fixed_sizes(config: LanguageConfig) -> str:
    """Name the batch sizes that the config fixes, which are counted as they are."""
    sizes = {
        "sampling.batch_size": config.sampling.batch_size,
        "optimizer.micro_batch_size": config.optimizer.micro_batch_size,
    }
    return "".join(
        f"{key} is fixed at {size}, and null would size it to fit. "
        for key, size in sizes.items()
        if size
    )
