"""Turning `lora.targets` into the modules of one model that peft is to adapt."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from lever_grpo.errors import UserError
from lever_grpo.models.layers import is_linear, language_modules, projections
from lever_grpo.models.vision.families import part_of
from lever_grpo.runtime import console

_DECODER_LAYER = re.compile(r".*?\.\d+(?=\.)")  # a module's name, up to the index of its layer
_TOKEN_MIXER = re.compile(r"\.(\w*attn|\w*attention|mixer|mamba|conv|temporal_block)\.")


def target_modules(
    model: Any, targets: list[str] | str, parts: Collection[str] | None
) -> list[str] | str:
    """Return peft's `target_modules` for `lora.targets`: a list of name endings, or a regex.

    `parts` are the trained parts of a vision-language model, or None for one that trains on text.
    `targets` apply to the language model. A trained tower or connector has every linear layer
    adapted.
    """
    modules = dict(model.named_modules())
    chosen = set(_language_targets(model, targets) if parts is None or "llm" in parts else ())
    if parts is not None:
        vision_names = (name for name in modules if part_of(name) in set(parts) - {"llm"})
        chosen |= {name for name in vision_names if is_linear(modules[name])}
    if parts is None and not isinstance(targets, str):
        candidates = [targets]
    elif any("expert" in name for name in modules):
        # peft takes a bare `gate_proj`, or a regex that ends in one, to mean the experts' too.
        candidates = [_endings(chosen, 2)]
    else:
        candidates = [_endings(chosen, 1), _endings(chosen, 2)] if parts is None else []
    for endings in candidates:
        if set(_ending_in(endings, modules)) == chosen:
            return endings
    return _regex(chosen, modules)


def _language_targets(model: Any, targets: list[str] | str) -> list[str]:
    """Return the full names of the language model's modules that `lora.targets` selects."""
    names = [name for name in projections(model) if "expert" not in name]
    if targets == "all-linear":
        return names
    layers = _by_decoder_layer(names)
    if isinstance(targets, str):
        # A layer with no token mixer of a known name has all of its projections adapted.
        mixers = ([*filter(_TOKEN_MIXER.search, members)] or members for members in layers.values())
        return [name for mixer in mixers for name in mixer]
    weighted = [
        name for name, module in language_modules(model).items() if hasattr(module, "weight")
    ]
    if missing := [target for target in targets if not _ending_in([target], weighted)]:
        raise UserError(
            f"lora.targets: the model has no {', '.join(missing)}. "
            f"Use attention, all-linear, or some of: {', '.join(_endings(weighted, 1))}."
        )
    chosen = _ending_in(targets, weighted)
    if missed := layers.keys() - _by_decoder_layer(chosen).keys():
        console.warn(
            f"lora.targets leaves {len(missed)} of the model's {len(layers)} layers without an "
            "adapter. lora.targets=attention reaches every layer."
        )
    return chosen


def _by_decoder_layer(names: Iterable[str]) -> dict[str, list[str]]:
    """Group module names under the name of their decoder layer, and drop those in none."""
    layers = defaultdict(list)
    for name in names:
        if layer := _DECODER_LAYER.match(name):
            layers[layer[0]].append(name)
    return layers


def _endings(names: Iterable[str], depth: int) -> list[str]:
    """Return the distinct endings of dotted names, each `depth` components long, sorted."""
    return sorted({".".join(name.split(".")[-depth:]) for name in names})


def _ending_in(endings: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the dotted names whose last components are one of `endings`, as peft matches them."""
    suffixes = tuple(f".{ending}" for ending in endings)
    return [name for name in names if f".{name}".endswith(suffixes)]


def _regex(chosen: set[str], names: Iterable[str]) -> str:
    """Return a regex that matches just the chosen names out of `names`."""
    any_layer = {re.sub(r"(layers|blocks)\.\d+", r"\1.\\d+", name) for name in chosen}
    pattern = "|".join(sorted(any_layer))
    is_exact = set(filter(re.compile(pattern).fullmatch, names)) == chosen
    return pattern if is_exact else "|".join(sorted(map(re.escape, chosen)))
