"""Keeping a LongRoPE model to one set of rotary factors for a whole run."""

from types import MethodType
from typing import Any

import torch
from transformers import GenerationMixin

from lever_grpo.runtime import console


def fix_rotary_factors(model: Any, longest_sequence: int) -> None:
    """Give every position the long factors if a sequence may outgrow the original context.

    transformers chooses by the longest sequence in each pass. A token would then be sampled under
    the short factors and trained under the long ones. vLLM, too, chooses once.
    """
    for rotary in model.modules():
        is_fixed = hasattr(rotary, "takes_long_factors")
        if is_fixed or getattr(rotary, "rope_type", None) == "longrope":
            original = rotary.config.rope_parameters["original_max_position_embeddings"]
            is_long = longest_sequence > original
            if is_fixed and rotary.takes_long_factors == is_long:
                continue
            rotary.rope_type, rotary.takes_long_factors = "longrope", is_long
            position = torch.tensor([[longest_sequence - 1]], device=model.device)
            rotary(position.float(), position)  # which selects the factors
            rotary.rope_type = "default"  # and now nothing selects them again
            _keep_cache_in_generate(model)
            if is_long:
                console.say(
                    f"Sequences may pass the model's original context of {original} tokens, so all "
                    "positions take its long rotary factors."
                )


def _keep_cache_in_generate(model: Any) -> None:
    """Stop Phi's `generate` from dropping its cache where a sequence passes the original context.

    With fixed factors that is needless, and transformers 5.17 does not fill the cache again.
    """
    for module in model.modules():
        if isinstance(module, GenerationMixin) and model.config.model_type in ("phi3", "phimoe"):
            prepare = MethodType(GenerationMixin.prepare_inputs_for_generation, module)
            vars(module)["prepare_inputs_for_generation"] = prepare
