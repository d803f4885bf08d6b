"""A causal language model in this process as the reader. It loads when first needed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from lever_grpo.config.schema import LocalModel
from lever_grpo.core.seeds import digest
from lever_grpo.models import pretrained
from lever_grpo.models.onednn_linear import use_onednn
from lever_grpo.models.precision import choose_dtype
from lever_grpo.runtime import between_jobs, console
from lever_grpo.selector.readers.decoding import (
    DecodeResult,
    PlainDecoder,
    StopCondition,
    TokenizedRequest,
    Tokens,
    TreeDecoder,
)
from lever_grpo.selector.readers.protocol import OnReadings, Reading, Request, first_line

_BATCH_TOKENS = 4096  # prompt tokens whose keys and values are held at once
_TOKENS_PER_PASS = {"cpu": 448, "other": 2048}


class ReaderTokenizer:
    """The local reader's tokenizer, with the length of its model's `context` in tokens."""

    def __init__(self, settings: LocalModel) -> None:
        options = {"trust_remote_code": settings.trust_remote_code}
        config = pretrained.load("AutoConfig", settings.name, **options).get_text_config()
        # A special token's text in a row must stay ordinary text.
        options["split_special_tokens"] = True
        self.tokenizer = pretrained.load("AutoTokenizer", settings.name, **options)
        self.context: int = getattr(config, "max_position_embeddings", None) or 10**6

    def count(self, text: str) -> int:
        """Return the number of tokens in `text`, with no special tokens added."""
        return len(self._encode(text))

    def tokenize(self, request: Request) -> TokenizedRequest:
        """Tokenize a request's prompt, and its answers and guesses as continuations of it."""
        tail_ids = self._encode(request.prompt[-64:])

        def continuation(text: str) -> Tokens:
            # Tokenized after the prompt's end, since a word's tokens depend on what precedes it.
            joined = self._encode(request.prompt[-64:] + text)
            keeps_tail = joined[: len(tail_ids)] == tail_ids
            return joined[len(tail_ids) :] if keeps_tail else self._encode(text)

        return TokenizedRequest(
            tuple(self.tokenizer(request.prompt, verbose=False).input_ids),
            tuple(map(continuation, request.answers)),
            tuple(map(continuation, request.guesses)),
        )

    def newline_ids(self) -> set[int]:
        """Return the ids of all the tokens whose text holds a line break."""
        pieces = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return {token for token, piece in enumerate(pieces) if "\n" in piece}

    def _encode(self, text: str) -> Tokens:
        """Return the token ids of `text`, with no special tokens added."""
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


class LocalReader:
    """A `Reader` that runs a causal language model in this process, loaded at first use."""

    def __init__(
        self,
        settings: LocalModel,
        tokens: ReaderTokenizer,
        max_new_tokens: int,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.tokens = tokens
        self.max_new_tokens = max_new_tokens
        self.device = device
        self.dtype = choose_dtype(settings.dtype, device)

    @cached_property
    def identity(self) -> Mapping[str, object]:
        model = pretrained.identity(self.settings.name)
        return {"model": model, "dtype": str(self.dtype), "max_new_tokens": self.max_new_tokens}

    def read(self, requests: Sequence[Request], on_readings: OnReadings) -> None:
        tokenized = [self.tokens.tokenize(request) for request in requests]
        for batch in _batches(tokenized):
            results = self.decoder([tokenized[i] for i in batch])
            on_readings(dict(zip(batch, map(self._to_reading, results), strict=True)))

    @cached_property
    def decoder(self) -> TreeDecoder | PlainDecoder:
        """The loaded model, which a sweep's jobs share."""
        key = digest(self.identity), self.settings.trust_remote_code, self.device
        return between_jobs.reused("reader", key, self._load_decoder)

    def _load_decoder(self) -> TreeDecoder | PlainDecoder:
        """Load the model into a `TreeDecoder`, or a `PlainDecoder` if it can't run as a tree."""
        name, trust = self.settings.name, self.settings.trust_remote_code
        model = pretrained.load(
            "AutoModelForCausalLM", name, dtype=self.dtype, trust_remote_code=trust
        )
        use_onednn(model.to(self.device).eval())
        end_ids = {
            *pretrained.eos_token_ids(name, model.config),
            self.tokens.tokenizer.eos_token_id,
        }
        stop_ids = frozenset(self.tokens.newline_ids() | end_ids - {None})
        stop = StopCondition(stop_ids, self.max_new_tokens)
        if reason := _tree_unsupported_reason(model):
            console.say(f"The reader takes the plain, slower path: {reason}.")
            return PlainDecoder(model, stop)
        tokens_per_pass = _TOKENS_PER_PASS["cpu" if self.device.type == "cpu" else "other"]
        return TreeDecoder(model, stop, tokens_per_pass)

    def _to_reading(self, result: DecodeResult) -> Reading:
        """Convert a decoder's result to its first line and the answers' total probability."""
        text = self.tokens.tokenizer.decode(result.tokens, skip_special_tokens=True)
        return Reading(first_line(text), min(sum(result.probabilities), 1.0))


def _batches(tokenized: Sequence[TokenizedRequest]) -> Iterator[list[int]]:
    """Yield the requests' indices in batches of about `_BATCH_TOKENS` prompt tokens.

    They are sorted by prompt, so that those with a common prefix are neighbours.
    """
    batch: list[int] = []
    token_count = 0
    for i in sorted(range(len(tokenized)), key=lambda i: tokenized[i].prompt):
        batch.append(i)
        token_count += len(tokenized[i].prompt)
        if token_count >= _BATCH_TOKENS:
            yield batch
            batch, token_count = [], 0
    if batch:
        yield batch


def _tree_unsupported_reason(model: Any) -> str | None:
    """Return why `TreeDecoder` can't be used with the model, or None if it can.

    Two short prompts are run through both decoders, which must agree.
    """
    if not pretrained.has_full_attention(model):
        return "the model has sliding-window or recurrent layers"
    probes = [
        TokenizedRequest((5, 6, 7, 8), ((9, 10),)),
        TokenizedRequest((5, 6, 11, 12, 13), ((14,),)),
    ]
    stop = StopCondition(frozenset({0}), max_new_tokens=1)
    try:
        tree_results = TreeDecoder(model, stop, tokens_per_pass=1)(probes)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
        return "the model does not take a tree-shaped attention mask"
    tolerance = 1e-2 if model.dtype == torch.float32 else 0.5  # in log-probability
    for pair in zip(tree_results, PlainDecoder(model, stop)(probes), strict=True):
        log_probs = (math.log(max(result.probabilities[0], 1e-300)) for result in pair)
        if not math.isclose(*log_probs, abs_tol=tolerance):
            return "the model gives other probabilities under a tree-shaped attention mask"
    return None
