"""Loading a model to train, with LoRA or in full, from the Hub, an earlier run or an adapter."""

import json
import warnings
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D
from transformers.utils.quantization_config import Mxfp4Config

from lever_grpo.config.language import LanguageConfig, Lora
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.models.layers import language_modules
from lever_grpo.models.lora_targets import target_modules
from lever_grpo.models.merging import merge_adapter
from lever_grpo.models.quantization import import_bitsandbytes, nf4_options
from lever_grpo.models.vision.families import part_of
from lever_grpo.runtime import console


def locate(
    config: LanguageConfig, start: str | Path | None, quiet: bool = False
) -> tuple[str, Path | None]:
    """Return the base model's name or folder, and the adapter's folder if there is one.

    `start` is a run, an export, a peft adapter or a model's folder. None means `model.name`.
    """
    if start is None:
        return config.model.name, None
    folder = Path(start) / "export" if (Path(start) / "export").is_dir() else Path(start)
    if (folder / "adapter_config.json").is_file():
        base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
        # A resume checks the base by its content, and so can take one that has moved.
        has_moved = config.resume and Path(base).is_absolute() and not Path(base).exists()
        is_export = (folder / "lever_grpo.yaml").is_file()
        used = base if is_export and not has_moved else config.model.name
        if used != config.model.name and not quiet:
            console.say(f"The adapter's base model, {used}, takes the place of model.name.")
        elif base != used and not quiet:
            console.warn(f"The adapter in {folder} was trained on {base}. Loading it onto {used}.")
        return used, folder
    if (folder / "config.json").is_file():
        if not quiet:
            console.say(
                f"Starting from the model in {folder}, which takes the place of model.name."
            )
        return str(folder), None
    raise UserError(f"{start} holds no finished language run, peft adapter or model.")


def load_model(
    config: LanguageConfig,
    base: str,
    adapter: Path | None,
    dtype: torch.dtype,
    is_vlm: bool,
    device: torch.device | None,
) -> Any:
    """Load a model for training: with the given adapter, with a new one, or in full.

    The weights to train have `requires_grad`, and are float32, so that no update rounds away.
    Without a `device`, the model stays on the host for sharding to load. A model to train in full
    then keeps its files' precision, in which it is mapped from them and takes no memory.
    """
    is_mapped = device is None and adapter is None
    full_dtype, device = "auto" if is_mapped else torch.float32, device or torch.device("cpu")
    attention, trust = config.execution.attention, config.model.trust_remote_code
    auto_class = "AutoModelForImageTextToText" if is_vlm else "AutoModelForCausalLM"
    model = pretrained.load(
        auto_class,
        base,
        dtype=dtype if config.lora.r else full_dtype,
        trust_remote_code=trust,
        attn_implementation=None if attention == "shared" else attention,
        **_quantization_options(config, auto_class, base, dtype, device),
    )
    if config.model.quantization and not config.lora.r:  # an adapter is to be merged into it
        model = model.dequantize(torch.float32)
    if getattr(model, "is_loaded_in_4bit", False):
        from lever_grpo.models.quantized_linear import use_quantized_linear

        use_quantized_linear(model)
    if not config.lora.r:  # a merge is checked by running the model
        model.to(device)
    return make_trainable(model, config, adapter, is_vlm).to(device)


def load_frozen(base: str, adapter: Path | None, dtype: torch.dtype, trust: bool) -> Any:
    """Load a text model that is only to be run, with its adapter if it has one."""
    model = pretrained.load("AutoModelForCausalLM", base, dtype=dtype, trust_remote_code=trust)
    return (_with_adapter(model, adapter) if adapter else model).requires_grad_(False)


def _quantization_options(
    config: LanguageConfig, auto_class: str, base: str, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    """Return the arguments that load a model in NF4, or out of MXFP4, which has no gradient."""
    trust = config.model.trust_remote_code
    if config.model.quantization:
        return nf4_options(auto_class, base, trust, dtype, device)
    stored = pretrained.load("AutoConfig", base, trust_remote_code=trust)
    is_mxfp4 = getattr(stored, "quantization_config", {}).get("quant_method") == "mxfp4"
    return {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4 else {}


def make_trainable(model: Any, config: LanguageConfig, adapter: Path | None, is_vlm: bool) -> Any:
    """Give a loaded model its adapter, if any, and freeze whatever is not to be trained."""
    parts = config.trained_parts if is_vlm else None
    if (adapter or config.lora.r) and find_spec("bitsandbytes"):
        import_bitsandbytes()  # before peft does, which would let it download a kernel
    if adapter is not None:
        model = _with_adapter(model, adapter)
        rank = getattr(model.active_peft_config, "r", config.lora.r)
        if config.lora.r not in (0, rank):
            console.warn(
                f"lora.r={config.lora.r} has no effect: the adapter keeps its rank, {rank}."
            )
        model = model if config.lora.r else _merged(model, adapter).requires_grad_(True)
    elif config.lora.r:
        model = _with_new_adapter(model, config.lora, config.seed, parts)
    return _freeze_all_but(parts, model) if parts else _freeze_all_but_language(model)


def _freeze_all_but_language(model: Any) -> Any:
    """Freeze any towers and connectors of a model that trains on text, which never runs them."""
    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    modules = language_modules(base).values()
    in_use = {weight for module in modules for weight in module.parameters(recurse=False)}
    for weight in model.parameters():
        weight.requires_grad &= weight in in_use
    return model


def _freeze_all_but(parts: Collection[str], model: Any) -> Any:
    """Freeze a vision-language model outside these parts. Refuse a part with nothing to train."""
    for name, weight in model.named_parameters():
        weight.requires_grad &= part_of(name) in parts
    trained = {part_of(name) for name, weight in model.named_parameters() if weight.requires_grad}
    for part in sorted(set(parts) - trained):
        raise UserError(
            f"tune_mm_{part} is on, and the model or adapter has no such weights to train. "
            f"Set tune_mm_{part}=false."
        )
    return model


def _with_new_adapter(model: Any, lora: Lora, seed: int, parts: Collection[str] | None) -> Any:
    """Wrap a model in a new LoRA adapter, initialised from the seed."""
    settings = peft.LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha or 2 * lora.r,
        target_modules=target_modules(model, lora.targets, parts),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type=None if parts else "CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, settings)


def _with_adapter(model: Any, folder: Path) -> Any:
    """Load a saved adapter onto a model for further training, or refuse one that does not fit."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # they would stay random
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `merge_adapter` unties
            adapted = peft.PeftModel.from_pretrained(
                model, folder, is_trainable=True, torch_device="cpu"
            )
    except (RuntimeError, ValueError, OSError, UserWarning) as error:
        cause = str(error).splitlines()[0][:200]
        raise UserError(
            f"The adapter in {folder} does not fit {model.name_or_path}: {cause}"
        ) from None
    adapted.active_peft_config.base_model_name_or_path = model.name_or_path  # for the export
    return adapted


def _merged(adapted: Any, folder: Path) -> Any:
    """Merge the adapter from `folder` into its model, or refuse if that gives another model."""
    try:
        return merge_adapter(adapted)
    except ValueError as error:
        raise UserError(
            f"lora.r=0 can't merge the adapter in {folder}: {error}. "
            "Leave lora.r above 0 to train it further as it is."
        ) from None
