"""Activation checkpointing: a layer is computed again in the backward pass, and not kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def checkpointable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that transformers would checkpoint."""
    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]


@contextmanager
def checkpointing(layers: list[nn.Module]) -> Iterator[None]:
    """Checkpoint these layers in the forward passes that are made within the block.

    transformers does so only in training mode, which would also turn dropout on.
    """
    for layer in layers:
        vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
