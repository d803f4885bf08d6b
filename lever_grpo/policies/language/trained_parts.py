"""Telling which parts of a language model train."""

from collections import Counter, defaultdict
from typing import Any

from lever_grpo.models.vision.families import part_of

_PART_NAMES = {"llm": "language model", "mlp": "connector", "vision": "vision tower"}
LANGUAGE_MODEL = _PART_NAMES["llm"]


def part_name(weight_name: str, has_vision: bool) -> str:
    """Return the name of the part that a weight belongs to."""
    return _PART_NAMES[part_of(weight_name)] if has_vision else LANGUAGE_MODEL


def describe_trained(model: Any, has_vision: bool) -> str:
    """Say how many weights of each part train, through which adapters, and what is frozen."""
    counts: Counter[str] = Counter()
    adapted: defaultdict[str, set[str]] = defaultdict(set)
    for name, weight in model.named_parameters():
        part = part_name(name, has_vision)
        counts[part] += weight.numel() * weight.requires_grad
        if weight.requires_grad and ".lora_" in name:
            adapted[part].add(name.partition(".lora_")[0].rpartition(".")[2])

    def described(part: str) -> str:
        lora = f" (LoRA on {', '.join(sorted(adapted[part]))})" if part in adapted else ""
        return f"{counts[part]:,} weights in the {part}{lora}"

    trained = " and ".join(described(part) for part in counts if counts[part]) or "no weights"
    frozen = " and ".join(f"the {part}" for part in counts if not counts[part])
    return f"{trained}. Frozen: {frozen}" if frozen else trained
