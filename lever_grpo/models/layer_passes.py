"""Two other ways to run a model's layers in a pass: compiled, and with activation checkpointing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

Forward = Callable[..., Any]
_MOST_VARIANTS = 32  # of one function: with a gradient or not, for each kind of layer


def checkpointable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that transformers would checkpoint."""
    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]


def checkpointing(layers: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Checkpoint these layers in the forward passes that are made within the block.

    transformers does so only in training mode, which would also turn dropout on.
    """
    return _with_forwards({x: partial(checkpoint, x.forward, use_reentrant=False) for x in layers})


def compiling(layers: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Run these layers compiled within the block.

    Weights and lengths are inputs, so one compilation serves all layers that are alike, and every
    pass. The backward pass is compiled with the forward one, so that a failure shows at once.
    """
    return _with_forwards(
        {layer: partial(_compiled(type(layer).forward), layer) for layer in layers}
    )


@cache
def _compiled(plain: Forward) -> Forward:
    from torch._dynamo import config as dynamo  # slow to load
    from torch._functorch import config as autograd

    forward = torch.compile(plain, dynamic=True)

    def run(*arguments: Any, **options: Any) -> Any:
        limit = dynamo.patch(recompile_limit=_MOST_VARIANTS)  # type: ignore[attr-defined]
        at_once = autograd.patch(force_non_lazy_backward_lowering=True)
        with limit, at_once:
            return forward(*arguments, **options)

    return run


@contextmanager
def _with_forwards(forwards: dict[nn.Module, Forward]) -> Iterator[None]:
    earlier = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer, own_forward in earlier.items():
            del vars(layer)["forward"]
            if own_forward:
                vars(layer)["forward"] = own_forward
