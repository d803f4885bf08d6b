"""Requests as vLLM takes them, with each `sampling` setting meaning what it does locally."""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import torch

from lever_grpo.config.language import Decoding
from lever_grpo.core.rollouts import Rollout
from lever_grpo.core.seeds import derive_seed
from lever_grpo.engine.protocol import Request
from lever_grpo.engine.vllm.client import Json
from lever_grpo.engine.vllm.dispatch import Dispatcher
from lever_grpo.engine.vllm.media import prompt_fields
from lever_grpo.errors import UserError
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Rendered, Tokens

_TEXT_REQUESTS_AT_ONCE, _MEDIA_REQUESTS_AT_ONCE = 256, 32  # pixels take megabytes
_NEVER = -100.0  # the lowest logit bias that vLLM takes
_MAX_STOP_STRINGS = 4  # that vLLM takes
_CHUNK_TOKENS = 256
_ONE_TOKEN: Json = {"max_tokens": 1, "temperature": 0, "skip_reading_prefix_cache": True}
_NOTHING_YET = Rollout((), truncated=True, log_probs=())


class Completions:
    """Answers requests through a dispatcher, on its event loop.

    A rollout that is sampled ahead is asked for in chunks, so that it goes on under new weights.
    """

    def __init__(
        self, dispatcher: Dispatcher, renderer: Renderer, settings: Decoding, dtype: torch.dtype
    ) -> None:
        self.dispatcher = dispatcher
        self.renderer = renderer
        self.settings = settings
        self.dtype = dtype

    async def answer(self, request: Request[Rendered]) -> list[Rollout]:
        """Return a request's sampled rollouts, and then its scored ones."""
        starts = []
        if request.count:
            starts = await self._continue(request, _NOTHING_YET, request.count, request.seed)
        sampled = [self._finish(request, start, index) for index, start in enumerate(starts)]
        return await asyncio.gather(*sampled) + await self._score(request.prompt, request.to_score)

    async def prompt_as_read(self, prompt: Rendered) -> tuple[list[int], list[int]]:
        """Return a prompt's tokens as they are sent, and as the server says that it read them."""
        fields = {"sampling_params": _ONE_TOKEN, "return_token_ids": True}
        reply, _ = await self._generate(prompt, (), fields, at_once=1)
        sent = prompt_fields(prompt, self.renderer, self.dtype, salt="")["token_ids"]
        return sent, reply["prompt_token_ids"]

    async def _finish(self, request: Request[Rendered], rollout: Rollout, index: int) -> Rollout:
        limit = request.prompt.room(self.settings.max_new_tokens)
        while rollout.truncated and len(rollout.actions) < limit:
            position = index, len(rollout.actions)
            seed = None if request.seed is None else derive_seed(request.seed, *position)
            [rollout] = await self._continue(request, rollout, 1, seed)
        return rollout

    async def _continue(
        self, request: Request[Rendered], start: Rollout, count: int, seed: int | None
    ) -> list[Rollout]:
        """Return `count` continuations of a rollout, each by a chunk or else to its end."""
        settings, prompt = self.settings, request.prompt
        written = len(start.actions)
        stops = [*settings.stop, *request.stop]
        tokens = prompt.room(settings.max_new_tokens) - written
        # vLLM's penalties would not see the earlier chunks.
        may_chunk = not (settings.presence_penalty or settings.frequency_penalty)
        if may_chunk and (request.due or len(stops) > _MAX_STOP_STRINGS):
            tokens = min(tokens, _CHUNK_TOKENS)
        parameters = self._sampling_parameters(written, tokens, stops) | {
            "n": count,
            "temperature": 0,
        }
        if seed is not None:  # vLLM gives a group's rollouts this seed and the ones after it
            parameters |= {"temperature": request.temperature, "seed": seed % 2**62}
        at_once = _MEDIA_REQUESTS_AT_ONCE if prompt.media else _TEXT_REQUESTS_AT_ONCE
        if settings.batch_size:
            at_once = max(settings.batch_size // count, 1)
        fields = {"sampling_params": parameters}
        reply, version = await self._generate(prompt, start.actions, fields, at_once)
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        return [self._extended(start, choice, version, tokens, stops) for choice in choices]

    async def _score(self, prompt: Rendered, completions: Sequence[Tokens]) -> list[Rollout]:
        """Score completions, with one request for all the tokens that follow the same start.

        vLLM's `prompt_logprobs` would hold the logits of a whole prompt, in memory that it has not
        set aside, and with an adapter it crashes when another request is in the batch.
        """
        following = defaultdict(set)
        for tokens in completions:
            for position, token in enumerate(tokens):
                following[tokens[:position]].add(token)
        log_probs: dict[Tokens, float] = {}
        for start, wanted in following.items():
            # A reply is cut to as many tokens as were asked for, and starts with the likeliest.
            ids = [*wanted, min(wanted)]
            parameters = _ONE_TOKEN | {"logprob_token_ids": ids, "logprobs": len(ids)}
            # One at a time and without the cache, so that equal requests are rounded equally.
            reply, _ = await self._generate(prompt, start, {"sampling_params": parameters}, 1)
            candidates = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            log_probs |= {(*start, x["token_id"]): x["logprob"] for x in candidates}
        return [
            Rollout(tokens, log_probs=tuple(log_probs[tokens[: i + 1]] for i in range(len(tokens))))
            for tokens in completions
        ]

    async def _generate(
        self, prompt: Rendered, written: Tokens, fields: Json, at_once: int
    ) -> tuple[Json, int]:
        def body_for(label: str) -> Json:
            body = prompt_fields(prompt, self.renderer, self.dtype, salt=label)
            return body | {"token_ids": [*body["token_ids"], *written]} | fields

        # vLLM misplaces an adapter's vision parts in a batch that has both images and clips.
        has_clip = any(medium.kind == "video" for medium in prompt.media)
        kind = has_clip and self.dispatcher.server.needs.adapts_vision
        return await self.dispatcher.generate(body_for, at_once, kind)

    def _sampling_parameters(self, written: int, tokens: int, stops: list[str]) -> Json:
        settings = self.settings
        return {
            "top_p": settings.top_p,
            "top_k": settings.top_k or 0,
            "min_p": settings.min_p,
            "min_tokens": min(max(settings.min_new_tokens - written, 0), tokens),
            "max_tokens": tokens,
            "presence_penalty": settings.presence_penalty,
            "frequency_penalty": settings.frequency_penalty,
            "logit_bias": dict.fromkeys(self.renderer.placeholder_ids, _NEVER) or None,
            "stop_token_ids": self.renderer.end_ids,
            "ignore_eos": True,  # the server's own end tokens, which may be more than ours
            "stop": stops[:_MAX_STOP_STRINGS],
            "detokenize": bool(stops),
            "skip_special_tokens": False,
            "logprobs": 0,
        }

    def _extended(
        self, start: Rollout, choice: Json, version: int, asked_for: int, stops: list[str]
    ) -> Rollout:
        """Add a choice to a rollout, and end that where the local sampler would have ended it."""
        new = choice["token_ids"]
        tokens = (*start.actions, *new)
        log_probs = (entry["logprob"] for entry in choice["logprobs"]["content"])

        def has_stop_string(length: int) -> bool:
            text = self.renderer.decode_completion(tokens[:length])
            return any(stop in text for stop in stops)

        length = len(tokens)
        has_ended = choice["finish_reason"] == "stop" or tokens[-1] in self.renderer.end_ids
        # vLLM misses one that `min_tokens` covers, that spans two chunks, or that it was not told.
        if stops and has_stop_string(length):
            length = bisect_left(range(length), True, key=has_stop_string)
            has_ended = True
        if not has_ended and len(new) < asked_for:
            raise UserError(
                f"vLLM's context ended a completion after {len(tokens):,} tokens. Give it a higher "
                "--max-model-len, in sampler.arguments if the run starts it."
            )
        return Rollout(
            actions=tokens[:length],
            truncated=not has_ended,
            log_probs=(*(start.log_probs or ()), *log_probs)[:length],
            versions=(start.versions + (version,) * len(new))[:length],
        )
