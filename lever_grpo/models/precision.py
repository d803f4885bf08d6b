"""The precisions that `model.dtype` names, and the choice among them that `auto` makes."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

_MIXED = "bf16-mixed"
_LEAST_WIDTH = 256  # below this, the casts cost a CPU more than its bfloat16 products save


class Precision(NamedTuple):
    """The dtypes that a model computes in. What trains is always stored in float32."""

    weights: torch.dtype  # of frozen weights, and of sampling
    update: torch.dtype  # of the products in a pass that computes log-probs

    @classmethod
    def named(cls, name: str) -> "Precision":
        """Return the precision that a `model.dtype` other than `auto` names."""
        if name == _MIXED:
            return cls(torch.float32, torch.bfloat16)
        return cls(getattr(torch, name), getattr(torch, name))

    @property
    def name(self) -> str:
        """The value of `model.dtype` that names it."""
        return str(self.weights).removeprefix("torch.") if self.weights == self.update else _MIXED


def autocast(
    device: torch.device, dtype: torch.dtype, keep_casts: bool = False
) -> AbstractContextManager[Any]:
    """Compute products in `dtype` within the block. For float32, that turns autocast off."""
    return torch.autocast(device.type, dtype, dtype != torch.float32, keep_casts)


def tolerance_for(dtype: torch.dtype) -> float:
    """Return the mean gap in log-prob within which a fast path counts as the model's own."""
    return 1e-3 if dtype == torch.float32 else 0.15


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    """Return the dtype of a model that is only used. `auto` is bfloat16 on a GPU that has it."""
    if setting != "auto":
        return Precision.named(setting).weights
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def training_precision(setting: str, device: torch.device, hf_config: Any) -> Precision:
    """Return the precision to train in. On a CPU that has bfloat16, `auto` takes it for updates.

    A CPU still samples in float32, since its merged and packed weights are faster for few rows.
    """
    if setting != "auto":
        return Precision.named(setting)
    is_wide = hf_config.get_text_config().hidden_size >= _LEAST_WIDTH
    if device.type == "cpu" and is_wide and _cpu_has_bfloat16():
        return Precision.named(_MIXED)
    dtype = choose_dtype(setting, device)
    return Precision(dtype, dtype)


def _cpu_has_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
