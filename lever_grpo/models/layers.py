"""Finding a model's language part and its linear layers, from its structure alone."""

import re
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from lever_grpo.models.vision.families import part_of

_ROUTER = re.compile(r"(^|\.)(router|gate|\w*expert_gate)(\.|$)")
_STATE_SPACE_CLASS = re.compile(r"Mamba|Mixer")


def language_modules(model: Any) -> dict[str, nn.Module]:
    """Return the modules that read and write text, by name: all but any towers and connectors."""
    if model.config.get_text_config() is model.config:
        return dict(model.named_modules())
    roots = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    members = {module for root in roots for module in root.modules()}
    return {name: module for name, module in model.named_modules() if module in members}


def projections(model: Any) -> dict[str, nn.Module]:
    """Return the language model's linear layers that may be adapted or quantised, by name.

    That leaves out the head, a mixture's routers, and all of a Mamba mixer but its `in_proj`, since
    the mixer reads the other layers' weights without calling them.
    """

    def is_called(name: str) -> bool:
        parent, _, attribute = name.rpartition(".")
        parent_class = type(model.get_submodule(parent)).__name__
        return attribute == "in_proj" or not _STATE_SPACE_CLASS.search(parent_class)

    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in language_modules(model).items()
        if is_linear(module) and module is not head and not _ROUTER.search(name) and is_called(name)
    }


def is_linear(module: nn.Module) -> bool:
    """Return whether a module is a linear layer. GPT-2's `Conv1D` is one, with its axes swapped."""
    return isinstance(module, nn.Linear | Conv1D)


def decoder_blocks(model: Any) -> list[nn.Module]:
    """Return the language model's decoder layers, which every pass runs once each."""
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, GradientCheckpointingLayer) and part_of(name) == "llm"
    ]
