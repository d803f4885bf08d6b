"""The two ways to generate sequences: over pages, or in waves through the model's `generate`."""

from abc import ABC, abstractmethod
from bisect import insort
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lever_grpo.engine.local.draw import Draw, Drawn
from lever_grpo.engine.local.model_runner import ModelRunner
from lever_grpo.engine.local.pages import PagePool
from lever_grpo.engine.local.scheduler import Scheduler
from lever_grpo.engine.local.sequence import Sequence
from lever_grpo.policies.language.hf_backend import HFBackend
from lever_grpo.policies.memory_plan import SamplingLimits

Record = Callable[[list[Sequence], Drawn], None]  # adds tokens to sequences, and may finish them


class Decoder(ABC):
    """Holds unfinished sequences, and generates their tokens."""

    limits: SamplingLimits
    keeps_casts = False  # whether autocast should keep the weights that it lowers during a step

    @abstractmethod
    def add(self, sequence: Sequence) -> None:
        """Take on a sequence."""

    @abstractmethod
    def remove(self, sequence: Sequence, cache: bool = False) -> None:
        """Let a sequence go. `cache` says that a later prompt will begin with its tokens."""

    @abstractmethod
    def step(self, record: Record, ahead: bool) -> int:
        """Generate some tokens, hand them to `record`, and return the number of decoding steps."""

    def awake(self) -> AbstractContextManager[None]:
        """Be ready for `step` within the block, during which the weights stay as they are."""
        return nullcontext()

    def note_new_weights(self) -> None:  # noqa: B027
        """Share nothing any more that earlier weights have computed."""

    def release(self) -> None:  # noqa: B027
        """Free the cache, once there is no sequence."""


class PagedDecoder(Decoder):
    """Admits sequences whenever there is room, and decodes all that run together."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.limits = runner.limits
        self.release()

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence, cache: bool = False) -> None:
        self.scheduler.remove(sequence, cache)

    def step(self, record: Record, ahead: bool) -> int:
        if prefills := self.scheduler.admit(ahead):
            self._reserve()
            record(*self.runner.prefill(prefills))
            return 0
        sequences, steps = self.scheduler.next_batch(self.runner.tuning.steps_between_checks, ahead)
        if not sequences:
            return 0
        self._reserve()
        record(sequences, self.runner.decode(sequences, steps))
        return steps

    def awake(self) -> AbstractContextManager[None]:
        return self.runner.awake()

    def note_new_weights(self) -> None:
        self.scheduler.note_new_weights()

    def release(self) -> None:
        pool = PagePool(self.limits.pages, self.runner.cache.page_size)
        self.scheduler = Scheduler(pool, self.limits.rows)
        self.runner.cache.release()

    def _reserve(self) -> None:
        pool = self.scheduler.pool
        self.runner.cache.reserve(pool.highest + 1, pool.capacity + 1)


class WaveDecoder(Decoder):
    """Runs a batch of sequences to their ends at each step. It serves any model."""

    keeps_casts = True

    def __init__(self, backend: HFBackend, draw: Draw, limits: SamplingLimits) -> None:
        self.backend = backend
        self.draw = draw
        self.limits = limits
        self.waiting: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_due_and_longest_first)

    def remove(self, sequence: Sequence, cache: bool = False) -> None:
        self.waiting.remove(sequence)

    def step(self, record: Record, ahead: bool) -> int:
        wave = self._next_wave([x for x in self.waiting if ahead or not x.is_ahead])
        steps = 0

        def choose(logits: Tensor) -> Tensor | None:
            nonlocal steps
            steps += 1
            rows = [row for row, sequence in enumerate(wave) if not sequence.is_finished]
            going = [wave[row] for row in rows]
            drawn = self.draw(logits[rows], self.draw.choices(going, steps=1))
            record(going, drawn)
            if all(sequence.is_finished for sequence in going):
                return None
            tokens = torch.zeros_like(logits[:, :1], dtype=torch.long)
            tokens[rows] = drawn.tokens
            return tokens

        for sequence in wave:
            sequence.restart()  # after a wave that ran out of memory
        prompts = [sequence.owner.request.prompt for sequence in wave]
        self.backend.generate(prompts, max(sequence.limit for sequence in wave), choose)
        return steps - 1  # the first token comes from the prompts' pass

    def _next_wave(self, waiting: list[Sequence]) -> list[Sequence]:
        """Return the first sequences that fit together. A prompt with media goes by itself."""
        first = waiting[0].owner.request.prompt
        wave: list[Sequence] = []
        longest = 0
        for sequence in waiting:
            prompt = sequence.owner.request.prompt
            if (prompt.media or first.media) and prompt is not first:
                continue
            longest = max(longest, prompt.length)
            if wave and len(wave) >= self.limits.rows_of_a_wave(longest):
                break
            wave.append(sequence)
        return wave


def _due_and_longest_first(sequence: Sequence) -> tuple[int, int]:
    """Order sequences so that those of a wave need little padding."""
    request = sequence.owner.request
    return request.due, -request.prompt.length
