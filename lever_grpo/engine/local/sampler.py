"""The local engine's front: it turns requests into sequences, and finished ones into rollouts."""

import itertools
import time
from contextlib import ExitStack

import numpy as np
import torch

from lever_grpo.config.language import Decoding
from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.local.decoder_choice import choose_decoder
from lever_grpo.engine.local.decoders import Decoder
from lever_grpo.engine.local.draw import Drawn
from lever_grpo.engine.local.scheduler import TooLong
from lever_grpo.engine.local.sequence import OpenRequest, Sequence
from lever_grpo.engine.protocol import NamedWeights, Reply, Request, Sampler
from lever_grpo.errors import UserError
from lever_grpo.policies.language.backend import Backend
from lever_grpo.policies.memory_plan import MemoryPlan, SamplingLimits, is_out_of_memory
from lever_grpo.rendering.tokens import Rendered
from lever_grpo.runtime import console


class LocalSampler(Sampler[Rendered]):
    """Generates with the very model that is being trained, on the thread that calls `step`.

    `records` and `compiles` allow CUDA graphs and compiled layers on a GPU.
    """

    def __init__(
        self,
        backend: Backend,
        settings: Decoding,
        memory: MemoryPlan,
        records: bool = False,
        compiles: bool = False,
    ) -> None:
        super().__init__(settings.temperature)
        self.backend = backend
        self.settings = settings
        self.memory = memory
        self.records = records
        self.compiles = compiles
        self.draws_from_policy = not settings.changes_probabilities
        self._open: dict[Reply, OpenRequest] = {}
        self._arrivals = itertools.count()
        self._decoder: Decoder | None = None  # made at the first step
        self._awake: ExitStack | None = None
        self._is_trial = False  # of another sampler's decoder, which that one shrinks if need be

    @property
    def max_rows(self) -> int:  # type: ignore[override]
        return self.memory.sampling_limits().rows

    def submit(self, request: Request[Rendered]) -> Reply:
        reply = Reply()
        self._open[reply] = owner = OpenRequest(request, reply, self.backend)
        limit = request.prompt.room(self.settings.max_new_tokens)
        uniforms = [None] * request.count
        if request.seed is not None:
            shape = request.count, self.settings.max_new_tokens
            uniforms = list(np.random.default_rng(request.seed).random(shape))
        temperature = request.temperature
        sampled = [
            Sequence(owner, self._priority(request), limit, temperature, x) for x in uniforms
        ]
        scored = [
            Sequence(owner, self._priority(request), len(tokens), 1.0, forced=tokens)
            for tokens in request.to_score
        ]
        owner.sequences = sampled + scored
        if self._decoder:
            for sequence in owner.unfinished():
                self._decoder.add(sequence)
        reply.add_done_callback(self._close)
        return reply

    @torch.inference_mode(False)  # whose tensors could not be written to in a later step
    @torch.no_grad()
    def step(self, ahead: bool = False) -> bool:
        if not any(ahead or not owner.request.due for owner in self._open.values()):
            return False
        began = time.perf_counter()
        try:
            decoder = self._awake_decoder()
            with self.backend.sampling(decoder.keeps_casts):
                self.throughput.decode_steps += decoder.step(self._record, ahead)
        except TooLong as error:
            error.sequence.owner.reply.set_exception(self._refusal(error.sequence))
        except (RuntimeError, MemoryError) as error:
            if self._is_trial or not is_out_of_memory(error):
                raise
            self._start_again_smaller(error)
        self.throughput.seconds += time.perf_counter() - began
        return True

    def rest(self) -> None:
        if self._awake:
            self._awake.close()
            self._awake = None
        if self._decoder and not self._open:
            self._decoder.release()

    def update_weights(self, weights: NamedWeights, version: int) -> None:
        super().update_weights(weights, version)
        if self._decoder:
            self._decoder.note_new_weights()

    def _priority(self, request: Request[Rendered]) -> tuple[int, int]:
        return request.due, next(self._arrivals)

    def _awake_decoder(self) -> Decoder:
        """Return the decoder, ready to step. A new one takes over if the limits have changed."""
        if self._awake is None:
            limits = self.memory.sampling_limits()
            if self._decoder is None or self._decoder.limits != limits:
                self._decoder = None  # so that its memory is free for the next
                self._decoder = self._new_decoder(limits)
            awake = ExitStack()
            awake.enter_context(self._decoder.awake())
            self._awake = awake
        assert self._decoder is not None
        return self._decoder

    def _new_decoder(self, limits: SamplingLimits) -> Decoder:
        """Return the fastest decoder that works, with all unfinished sequences in it."""

        def answer(decoder: Decoder, requests: list[Request[Rendered]]) -> list[list[Rollout]]:
            trial = LocalSampler(self.backend, self.settings, self.memory)
            trial._decoder = decoder
            trial._is_trial = True
            return trial.answer(requests)

        options = self.records, self.compiles
        decoder = choose_decoder(self.backend, self.settings, limits, *options, answer)
        for owner in self._open.values():
            for sequence in owner.unfinished():
                sequence.pages = []
                decoder.add(sequence)
        return decoder

    def _record(self, sequences: list[Sequence], drawn: Drawn) -> None:
        """Add each sequence's new tokens up to its end, and answer the requests that are done."""
        assert self._decoder is not None
        rows = zip(sequences, *(tensor.tolist() for tensor in drawn), strict=True)
        for sequence, tokens, log_probs, policy_log_probs in rows:
            count = self._add_tokens(sequence, tokens)
            sequence.log_probs += log_probs[:count]
            sequence.policy_log_probs += policy_log_probs[:count]
            sequence.versions += [self.weights_version or 0] * count
            self.throughput.tokens += count
            if sequence.is_finished:
                owner = sequence.owner
                self._decoder.remove(sequence, cache=owner.request.is_turn)
                if not owner.unfinished():
                    owner.reply.set_result([each.rollout() for each in owner.sequences])

    def _add_tokens(self, sequence: Sequence, tokens: list[int]) -> int:
        """Append tokens until one is an end token or completes a stop string. Return how many."""
        renderer = self.backend.renderer
        stops = *self.settings.stop, *sequence.owner.request.stop
        for count, token in enumerate(tokens, start=1):
            sequence.tokens.append(token)
            if sequence.forced:
                continue
            # A token has at least one byte, so these last ones hold any stop string that ends here.
            if token in renderer.end_ids or any(
                stop in renderer.decode_completion(sequence.tokens[-len(stop.encode()) - 1 :])
                for stop in stops
            ):
                sequence.has_stopped = True
                return count
        return len(tokens)

    def _close(self, reply: Reply) -> None:
        """Forget a request that was answered, has failed or was cancelled, and free its pages."""
        owner = self._open.pop(reply)
        if self._decoder:
            for sequence in owner.unfinished():
                self._decoder.remove(sequence)
        owner.sequences = []  # which refer back to it, and would keep its media's features alive

    def _refusal(self, sequence: Sequence) -> UserError:
        room = self.memory.sampling_limits().pages * self.backend.head.tuning.page_size
        return UserError(
            f"There is no room to sample {sequence.owner.request.name}: it has {sequence.length:,} "
            f"tokens so far, and the memory holds {room:,}. {self.memory.advice}"
        )

    def _start_again_smaller(self, error: BaseException) -> None:
        """Drop the decoder, so that the next step makes one under lower limits."""
        error.__traceback__ = None  # which holds the failed step's tensors
        self.rest()
        self._decoder = None
        self.memory.shrink("sampling", self.memory.sampling_limits)
        console.warn("Sampling ran out of memory, and goes on with smaller batches.")
