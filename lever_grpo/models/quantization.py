"""Loading a model whose frozen linear layers are held in 4 bits, through bitsandbytes."""

import logging
import sys
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.models.layers import is_linear, projections
from lever_grpo.runtime import console
from lever_grpo.runtime.extras import require

# 4 bits, an 8-bit scale for each block of 64 weights, and a float32 scale for each 256 of those.
NF4_BYTES_PER_WEIGHT = 1 / 2 + 1 / 64 + 4 / (64 * 256)


def import_bitsandbytes() -> ModuleType:
    """Import and return bitsandbytes without its reaching for the Hub, or raise a `UserError`.

    On a CPU with AVX512-BF16 its import downloads and runs a kernel through the `kernels` package,
    and logs a warning if it can't. That kernel is never used here, so the package is hidden.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        return require("bitsandbytes", extra="quantization")
    finally:
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels


def nf4_options(
    auto_class: str, name: str, trust_remote_code: bool, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    """Return the `from_pretrained` arguments that quantise a model's `projections` as they load.

    Each weight goes to the device alone and is quantised there before the next is read.
    """
    import_bitsandbytes()
    config = pretrained.load("AutoConfig", name, trust_remote_code=trust_remote_code)
    if any(getattr(part, "quantization_config", 0) for part in (config, config.get_text_config())):
        raise UserError(
            f"model.quantization=nf4 needs unquantised weights, and {name} is quantised already. "
            "Name the model that it was made from."
        )
    with torch.device("meta"):
        model = getattr(transformers, auto_class).from_config(
            config, trust_remote_code=trust_remote_code
        )
    _warn_of_unquantized_experts(model)
    linear = {layer_name for layer_name, module in model.named_modules() if is_linear(module)}
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=sorted(linear - projections(model).keys()),  # holds for 4 bits too
    )
    return {"quantization_config": settings, "device_map": {"": device}}


def _warn_of_unquantized_experts(model: nn.Module) -> None:
    """Warn if a mixture stacks its experts in 3-D weights, which bitsandbytes leaves as is."""
    weights = dict(model.named_parameters())
    stacked = [weight for name, weight in weights.items() if "expert" in name and weight.ndim == 3]
    if stacked:
        share = sum(map(Tensor.numel, stacked)) / sum(map(Tensor.numel, weights.values()))
        console.warn(
            f"model.quantization=nf4 can't quantise this model's experts, which are {share:.0%} "
            "of its weights. They stay in model.dtype."
        )


def is_quantized(layer: nn.Module) -> bool:
    """Return whether a layer holds its weight in 4 bits. Such a layer has `dense_weight()`."""
    return hasattr(layer, "dense_weight")
