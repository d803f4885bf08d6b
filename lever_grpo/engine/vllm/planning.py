"""Working out from a policy and its settings which vLLM server it needs, and on which GPUs."""

from typing import Any

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.sampler import VllmSampling
from lever_grpo.engine.vllm.requirements import Requirements
from lever_grpo.engine.vllm.serving import adapter_rank
from lever_grpo.errors import UserError
from lever_grpo.models.vision.families import part_of
from lever_grpo.policies.language.policy import LanguagePolicy

_SPARE_SHARE = 0.1  # of a shared GPU, for both processes' CUDA contexts and allocators
_VOCABULARY_PADDING = 64  # vLLM rounds a vocabulary up to a multiple of it


def plan_server(
    policy: LanguagePolicy, config: LanguageConfig, context: int | None
) -> tuple[Requirements, list[str]]:
    """Return what any server has to meet, and the arguments that place one of our own."""
    settings, model, processor = config.sampler, policy.model, policy.renderer.processor
    assert isinstance(settings, VllmSampling)
    if processor and (reason := processor.family.unservable(processor.hf_processor, model.config)):
        raise UserError(f"sampler=vllm can't take this model's media: {reason}.")
    shares_gpus = model.device.type == "cuda" and not (settings.base_url or settings.gpus)
    if shares_gpus and settings.max_staleness and settings.sleep is None:
        raise UserError(
            "sampler.max_staleness samples during the update, so vLLM needs GPUs of its own. Name "
            "them with sampler.gpus, or give a server's sampler.base_url."
        )
    if settings.gpus:
        _check_gpus(settings.gpus, config.trainer.devices if model.device.type == "cuda" else 0)
    rank, trained = adapter_rank(model), policy.trainable_state_dict()
    needs = Requirements(
        model=model.name_or_path,
        dtype=str(policy.precision.weights).removeprefix("torch."),
        context=context,
        headroom=_headroom(model.config.get_text_config(), context or 0),
        lora_rank=rank,
        model_type=model.config.model_type,
        has_media=processor is not None,
        adapts_vision=bool(rank and processor and {*map(part_of, trained)} - {"llm"}),
        sleeps=shares_gpus if settings.sleep is None else settings.sleep,
        trust_remote_code=config.model.trust_remote_code,
    )
    gpus = config.trainer.devices if shares_gpus else len(settings.gpus or [0])
    share = _share_left(policy) if shares_gpus else None
    placement = placement_arguments(gpus, model.config.get_text_config(), share)
    if not torch.cuda.is_available():  # there, a seeded prompt that is read in chunks crashes vLLM
        placement.append("--no-enable-chunked-prefill")
    return needs, placement


def placement_arguments(gpus: int, text_config: Any, memory_share: float | None) -> list[str]:
    """Return vLLM's arguments for this many GPUs, of whose memory it may take a share, or all."""
    sizes = (size for size in range(gpus, 0, -1) if gpus % size == 0)
    tensor_parallel = next(size for size in sizes if _divides(size, text_config))
    options = {
        f"--tensor-parallel-size {tensor_parallel}": gpus > 1,
        # Each API process would keep its own list of adapters.
        f"--data-parallel-size {gpus // tensor_parallel} --api-server-count 1": (
            gpus > tensor_parallel
        ),
        f"--gpu-memory-utilization {memory_share or 0:.2f}": memory_share,
    }
    return " ".join(filter(options.get, options)).split()


def _divides(gpus: int, text_config: Any) -> bool:
    """Say whether vLLM can divide a model's layers among this many GPUs."""
    heads = getattr(text_config, "num_attention_heads", 1)
    key_heads = getattr(text_config, "num_key_value_heads", None) or heads
    vocabulary = text_config.vocab_size + -text_config.vocab_size % _VOCABULARY_PADDING
    widths = heads, vocabulary, getattr(text_config, "intermediate_size", None) or gpus
    splits_or_copies_keys = key_heads % gpus == 0 or gpus % key_heads == 0
    return splits_or_copies_keys and all(width % gpus == 0 for width in widths)


def _headroom(text_config: Any, context: int) -> int:
    """Return a quarter more context, as far as the model has it with the same rotary factors."""
    limits = [context * 5 // 4, getattr(text_config, "max_position_embeddings", None)]
    rope = getattr(text_config, "rope_parameters", None) or {}
    limits += [rope.get("original_max_position_embeddings")]
    return min(limit for limit in limits if limit and limit >= context) - context if context else 0


def _check_gpus(gpus: list[int], trainers: int) -> None:
    """Refuse GPUs that the machine lacks, or that are among the trainer's first ones."""
    if max(gpus) >= (count := torch.cuda.device_count()) or min(gpus) < trainers:
        raise UserError(
            f"sampler.gpus={gpus} must be GPUs that the trainer leaves free. This machine has "
            f"{count}, and the trainer takes the first {trainers}."
        )


def _share_left(policy: LanguagePolicy) -> float:
    """Return the share of a GPU that the trainer's weights and optimiser leave of its budget."""
    total = torch.cuda.get_device_properties(policy.model.device).total_memory
    budget = min(policy.memory.budget, total)
    left = (1 - _SPARE_SHARE) * budget - policy.memory.resident
    return float(max(left, _SPARE_SHARE * budget) / total)
