"""The sampler that has a vLLM server generate, with each `sampling` setting meaning the same."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.sampler import VllmSampling
from lever_grpo.core.rollouts import Rollout
from lever_grpo.data.files import remove
from lever_grpo.engine.protocol import NamedWeights, RemoteSampler
from lever_grpo.engine.vllm.client import Json, Refused
from lever_grpo.engine.vllm.media import prompt_fields
from lever_grpo.engine.vllm.planning import plan_server
from lever_grpo.engine.vllm.server import Server, open_server
from lever_grpo.engine.vllm.serving import write_for_server
from lever_grpo.engine.vllm.weights import label_of, run_folder
from lever_grpo.errors import UserError
from lever_grpo.models.fingerprint import WEIGHTS, fingerprint
from lever_grpo.policies.language.policy import HALF_PRECISION_TOLERANCE, LanguagePolicy
from lever_grpo.rendering.tokens import Rendered
from lever_grpo.runtime import ranks

_TEXT_REQUESTS_AT_ONCE, _MEDIA_REQUESTS_AT_ONCE = 256, 32  # pixels take megabytes
_NEVER = -100.0  # the lowest logit bias that vLLM takes
_VOCABULARY_PROBES = 64
_ONE_TOKEN: Json = {"max_tokens": 1, "temperature": 0, "skip_reading_prefix_cache": True}


class VllmSampler(RemoteSampler[Rendered]):
    """Generates completions in a vLLM server, which gets the adapter or the full weights."""

    _server: Server  # on rank 0, while the sampler is running
    _folder: Path

    def __init__(self, policy: LanguagePolicy, config: LanguageConfig, context: int | None) -> None:
        """Plan the server. `context` is the most tokens in a prompt and its completion."""
        assert isinstance(config.sampler, VllmSampling)
        self.model, self.renderer, self.dtype = policy.model, policy.renderer, policy.compute_dtype
        self.settings, self.decoding = config.sampler, config.sampling
        self.temperature = config.sampling.temperature
        self._needs, self._placement = plan_server(policy, config, context)
        root = self.settings.weights_dir or Path(config.cache_dir, "vllm")
        self._root = Path(root).expanduser().resolve()
        is_processed = self.decoding.changes_probabilities or self.renderer.placeholder_ids
        self.reports_policy_log_probs, self.draws_from_policy = not is_processed, False

    @contextmanager
    def running(self) -> Iterator[None]:
        def open_and_say_if_exact() -> bool:
            self._folder = stack.enter_context(run_folder(self._root))
            parts = self.settings, self._needs, self._placement, self._folder
            self._server = stack.enter_context(open_server(*parts))
            served = self._server.model_config
            return "float32" in served["dtype"] and not served["quantization"]

        with ExitStack() as stack:
            ranks.on_all(self.make_room)
            if not ranks.on_rank_zero(open_and_say_if_exact):
                self.logprob_tolerance = HALF_PRECISION_TOLERANCE
            self.weights_version = None
            yield

    def make_room(self) -> None:
        if self._needs.sleeps:
            torch.cuda.empty_cache()

    def update_weights(self, weights: NamedWeights, version: int) -> None:
        """Write the weights to disk. The server loads them when it is next asked to generate."""

        def write() -> None:
            try:
                if ranks.rank() == 0:
                    if self._server.weights:  # first, so that the disk needs room for only one
                        remove(self._server.weights)
                    self._server.weights = self._folder / str(version)
                    write_for_server(self.model, remaining, self.dtype, self._server.weights)
            finally:  # gathering a weight takes every rank, also after one has failed
                deque(remaining, maxlen=0)

        remaining = iter(weights)
        ranks.on_all(write)
        self.weights_version = version

    def sample(
        self, prompts: Sequence[Rendered], count: int, seeds: Sequence[int] | None
    ) -> list[list[Rollout]]:
        def body_of(index: int) -> Json:
            if seeds is None:
                choosing: Json = {"temperature": 0}
            else:  # vLLM gives a group's rollouts this seed and the ones after it
                choosing = {"temperature": self.temperature, "seed": seeds[index] % 2**62}
            parameters = self._sampling_parameters(limits[index]) | choosing | {"n": count}
            return self._prompt_fields(prompts[index]) | {"sampling_params": parameters}

        limits = [prompt.room(self.decoding.max_new_tokens) for prompt in prompts]
        has_media = any(prompt.media for prompt in prompts)
        at_once = _MEDIA_REQUESTS_AT_ONCE if has_media else _TEXT_REQUESTS_AT_ONCE
        if self.decoding.batch_size:
            at_once = max(self.decoding.batch_size // count, 1)
        replies: dict[int, Json] = {}
        for indices in self._batchable(prompts):
            replies.update(
                zip(indices, self._server.generate(indices, body_of, at_once), strict=True)
            )
        in_order = (
            sorted(replies[i]["choices"], key=lambda x: x["index"]) for i in sorted(replies)
        )
        pairs = zip(in_order, limits, strict=True)
        return [[self._rollout(choice, limit) for choice in choices] for choices, limit in pairs]

    def score(self, prompts: Sequence[Rendered], rollouts: Sequence[Rollout]) -> list[list[float]]:
        """Score each token in a request of its own.

        vLLM's `prompt_logprobs` would hold the logits of a whole prompt, in memory that it has not
        set aside, and can crash it when another run's adapter is in the batch.
        """
        return list(map(self._score, prompts, rollouts))

    def difference(self, prompts: Sequence[Rendered]) -> str | None:
        server, size = self._server, len(self.renderer.tokenizer)
        if self._needs.lora_rank:  # full weights replace the server's
            ours, theirs = (fingerprint(name) for name in (self._needs.model, server.base_path))
            if WEIGHTS in ours and theirs.get(WEIGHTS, ours[WEIGHTS]) != ours[WEIGHTS]:
                return f"It serves {server.base_path}, whose weights are not {self._needs.model}'s."
        tokens = [*range(0, size, max(size // _VOCABULARY_PROBES, 1)), *self.renderer.end_ids]
        if server.detokenize(tokens) != self.renderer.tokenizer.decode(tokens):
            return f"Its tokenizer, that of {server.base_path}, reads tokens as other text."
        echo = {"sampling_params": _ONE_TOKEN, "return_token_ids": True}
        bodies: list[Json] = [self._prompt_fields(prompt) | echo for prompt in prompts]
        try:
            replies = server.generate(range(len(bodies)), bodies.__getitem__, at_once=1)
        except Refused as error:
            return str(error)
        for body, reply in zip(bodies, replies, strict=True):
            if (sent := body["token_ids"]) != (read := reply["prompt_token_ids"]):
                return f"It was sent a prompt of {len(sent)} tokens, and read {len(read)} others."
        return None

    def _batchable(self, prompts: Sequence[Rendered]) -> list[list[int]]:
        """Divide the prompts' indices into those that may be in the server together.

        vLLM misplaces an adapter's vision parts in a batch that has both images and clips.
        """
        apart = defaultdict(list)
        for index, prompt in enumerate(prompts):
            has_clip = any(medium.kind == "video" for medium in prompt.media)
            apart[has_clip and self._needs.adapts_vision].append(index)
        return list(apart.values())

    def _prompt_fields(self, prompt: Rendered) -> Json:
        assert self._server.weights is not None
        return prompt_fields(prompt, self.renderer, self.dtype, label_of(self._server.weights))

    def _score(self, prompt: Rendered, rollout: Rollout) -> list[float]:
        fields, tokens = self._prompt_fields(prompt), rollout.actions

        def body_of(position: int) -> Json:
            # A reply is cut to as many tokens as were asked for, and starts with the likeliest.
            wanted = {"logprob_token_ids": [tokens[position]] * 2, "logprobs": 2}
            before = [*fields["token_ids"], *tokens[:position]]
            return fields | {"token_ids": before, "sampling_params": _ONE_TOKEN | wanted}

        # One at a time and without the cache, so that equal requests are rounded equally.
        replies, scores = self._server.generate(range(len(tokens)), body_of, at_once=1), []
        for token, reply in zip(tokens, replies, strict=True):
            candidates = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            scores.append(next(x["logprob"] for x in candidates if x["token_id"] == token))
        return scores

    def _sampling_parameters(self, limit: int) -> Json:
        decoding = self.decoding
        return {
            "top_p": decoding.top_p,
            "top_k": decoding.top_k or 0,
            "min_p": decoding.min_p,
            "min_tokens": min(decoding.min_new_tokens, limit),
            "max_tokens": limit,
            "presence_penalty": decoding.presence_penalty,
            "frequency_penalty": decoding.frequency_penalty,
            "logit_bias": dict.fromkeys(self.renderer.placeholder_ids, _NEVER) or None,
            "stop_token_ids": self.renderer.end_ids,
            "ignore_eos": True,  # the server's own end tokens, which may be more than ours
            "stop": decoding.stop,
            "detokenize": bool(decoding.stop),
            "skip_special_tokens": False,
            "logprobs": 0,
        }

    def _rollout(self, choice: Json, limit: int) -> Rollout:
        """Convert a choice to a rollout that ends where the local sampler would have ended it."""
        tokens = choice["token_ids"]
        log_probs = [entry["logprob"] for entry in choice["logprobs"]["content"]]

        def has_stop_string(length: int) -> bool:
            text = self.renderer.decode_completion(tokens[:length])
            return any(stop in text for stop in self.decoding.stop)

        has_ended = choice["finish_reason"] == "stop" or tokens[-1] in self.renderer.end_ids
        if self.decoding.stop and has_stop_string(len(tokens)):  # vLLM lets `min_tokens` pass one
            length, has_ended = bisect_left(range(len(tokens)), True, key=has_stop_string), True
            tokens, log_probs = tokens[:length], log_probs[:length]
        if not has_ended and len(tokens) < limit:
            raise UserError(
                f"vLLM's context of {self._server.model_config['max_model_len']:,} tokens ended a "
                f"completion after {len(tokens):,} of {limit:,}. Give it a higher --max-model-len, "
                "in sampler.arguments if the run starts it."
            )
        sampled = tuple(tokens), not has_ended, tuple(log_probs)
        return Rollout(*sampled, weights_version=self.weights_version)
