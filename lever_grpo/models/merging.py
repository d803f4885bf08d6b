"""Merging an adapter into its model's weights, so that the result is the same model."""

from typing import Any

import torch
from torch import Tensor, nn

_PROBE_TOKENS = 16
_TOLERANCE = 1e-3  # of the mean gap in log-probs, in float32


def merge_adapter(adapted: Any) -> Any:
    """Return the `transformers` model that a float32 peft model's adapter merges into.

    Raises ValueError, with the cause, unless that model gives the same log-probs.
    """
    if adapted.active_peft_config.is_prompt_learning:
        raise ValueError("it is a learned prompt, and no change to the weights")
    model = adapted.eval().get_base_model()
    expected = _probe_logprobs(model)
    # A change to the head would otherwise reach the embeddings too, and the other way round.
    was_tied = _untie_head(model)
    try:
        model = adapted.merge_and_unload()
    except (RuntimeError, TypeError) as error:
        raise ValueError(str(error).splitlines()[0].rstrip(".")) from None
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if was_tied and torch.equal(embeddings.weight, head.weight):
        head.weight = embeddings.weight
        _record_tying(model, True)
    gap = (_probe_logprobs(model) - expected).abs().mean().item()
    if not gap <= _TOLERANCE:  # so that NaN fails too
        raise ValueError(f"the merged model's log-probs differ by {gap:.2g}")
    return model


def _untie_head(model: Any) -> bool:
    """Give the head a copy of any weight that it shares with the embeddings. Say if it had one."""
    shared = set(model.get_input_embeddings().parameters())
    layers = model.get_output_embeddings().modules()
    tied = [layer for layer in layers if dict(layer.named_parameters()).get("weight") in shared]
    for layer in tied:
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    if tied:
        _record_tying(model, False)
    return bool(tied)


def _record_tying(model: Any, is_tied: bool) -> None:
    """Say in the model's config whether its head is tied, which decides how an export loads."""
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied


@torch.no_grad()
def _probe_logprobs(model: Any) -> Tensor:
    """Return the log-probs, [1, tokens, vocabulary], after each of a few fixed tokens."""
    vocabulary = model.config.get_text_config().vocab_size
    # The later ids are left out, since a medium's placeholder may be among them.
    tokens = torch.linspace(vocabulary // 4, vocabulary // 2, _PROBE_TOKENS, device=model.device)
    needs_half_precision = model.config._attn_implementation == "flash_attention_2"
    if needs_half_precision:
        model.set_attn_implementation("eager")
    logits: Tensor = model(input_ids=tokens.long()[None], use_cache=False).logits
    if needs_half_precision:
        model.set_attn_implementation("flash_attention_2")
    return logits.log_softmax(-1)
