"""Working out from a policy and its settings which vLLM server it needs, and on which GPUs."""

from typing import Any

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.sampler import VllmSampling
from lever_grpo.engine.vllm.process import placement_arguments
from lever_grpo.engine.vllm.requirements import Requirements
from lever_grpo.engine.vllm.serving import adapter_rank
from lever_grpo.errors import UserError
from lever_grpo.models.vision.families import part_of
from lever_grpo.policies.language.policy import LanguagePolicy

_SPARE_SHARE = 0.1  # of a shared GPU, for both processes' CUDA contexts and allocators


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
        dtype=str(policy.compute_dtype).removeprefix("torch."),
        context=context,
        headroom=_headroom(model.config.get_text_config(), context or 0),
        lora_rank=rank,
        has_media=processor is not None,
        adapts_vision=bool(rank and processor and {*map(part_of, trained)} - {"llm"}),
        sleeps=shares_gpus if settings.sleep is None else settings.sleep,
        trust_remote_code=config.model.trust_remote_code,
    )
    gpus = config.trainer.devices if shares_gpus else len(settings.gpus or [0])
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)
    placement = placement_arguments(gpus, heads, _share_left(policy) if shares_gpus else None)
    if not torch.cuda.is_available():  # there, a seeded prompt that is read in chunks crashes vLLM
        placement.append("--no-enable-chunked-prefill")
    return needs, placement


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
    """Return the share of a GPU that the trainer's weights and optimiser leave between updates."""
    total = torch.cuda.get_device_properties(policy.model.device).total_memory
    return float(max(1 - _SPARE_SHARE - policy.memory.resident / total, _SPARE_SHARE))
