"""Sizing a language model's sampling and training passes to the memory of its device.

The plan follows from the settings, the model and the lengths alone, and never from what happens to
be free. So all ranks make the same plan, and so does a resumed run.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Group, GroupedRollouts, Rollout
from lever_grpo.errors import UserError
from lever_grpo.models.tuning import CACHE_GROWTH
from lever_grpo.policies.language.activation_costs import ActivationCosts, Tower
from lever_grpo.policies.language.backend import Backend
from lever_grpo.policies.language.footprint import Footprint
from lever_grpo.policies.memory_plan import MemoryPlan, MicroBatchLimit, SamplingLimits, advice_for
from lever_grpo.runtime import console

_GATHERED_UNITS = 2  # times the largest: for its weights, and for its whole gradient
_SHARE_OF_A_PASS = 1 / 8  # of sampling's room: for a decoding step, and again for a prefill
_SHARE_KEPT_AHEAD = 1 / 2  # of it, for pages that have to outlast the update
_LEAST_PASS_TOKENS = 64
_HEAP_GROWTH = 3  # a CPU's heap, with its holes, can be nearly this many times its tensors


def device_memory(config: LanguageConfig, device: torch.device) -> float:
    """Return the bytes that one rank may use: `execution.memory_gb`, or all of its device."""
    if config.execution.memory_gb:
        return config.execution.memory_gb * 1e9
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total / config.trainer.devices


class LanguageMemoryPlan(MemoryPlan):
    """Divides the memory that the weights and the optimiser leave among tokens."""

    def __init__(
        self,
        config: LanguageConfig,
        backend: Backend,
        model: Footprint,
        budget: float,
        trains: bool,
    ) -> None:
        super().__init__()
        self.config, self.backend, self.budget = config, backend, budget
        self.tuning, self.advice = backend.head.tuning, advice_for(config)
        self.costs = ActivationCosts(
            model, backend, config.sampling.max_new_tokens, Tower.of(backend)
        )
        trainable = model.trainable if trains else 0
        states = (2 + (config.kl.name != "none")) * trainable  # Adam's moments, and the reference
        gradient: float = trainable
        self._rank_difference = 0.0  # of the weights and their states, from a single process's
        if config.trainer.strategy == "ddp":
            self._rank_difference = trainable  # its buckets
        elif config.trainer.strategy != "single":
            self._rank_difference = (model.weights + states) / config.trainer.ranks - states
            # Local sampling gathers all weights beside the shards. A pass gathers a few units.
            if config.trainer.shards_weights and not config.sampler.runs_policy:
                self._rank_difference += _GATHERED_UNITS * model.largest_unit - model.weights
            gradient /= config.trainer.ranks
        self.resident = model.weights + states + self._rank_difference
        self._samples_ahead = trains and config.sampler.max_staleness > 0
        self._longest_sample = config.sampling.max_new_tokens  # with a prompt, once those are known
        self._sharded_away = trainable - gradient
        self._fixed = {"update": gradient + self.costs.head, "sampling": model.saved_per_pass}
        self.overhead = self.tuning.process_bytes
        if not self.tuning.is_gpu:  # what is kept on the host is on the device too
            # The first, best and latest weights, and a checkpoint's.
            holders = 1 if config.trainer.strategy == "ddp" else config.trainer.ranks
            self.overhead += 5 * trainable / holders
            has_media = hasattr(backend.head.model.config, "vision_config")
            self.overhead += has_media * config.media.cache_gb * 1e9

    def expect_prompts(self, longest: int) -> None:
        """Make the pool hold a whole sample of a prompt of this length, whatever else it holds."""
        self._longest_sample = longest + self.config.sampling.max_new_tokens
        self._fixed["sampling"] = self.costs.model.saved_per_pass + self.encoding(longest)

    def encoding(self, prompt: int) -> float:
        """Return the bytes that a vision tower holds for a moment, for a prompt of this length."""
        return prompt * self.costs.tower.layer

    def check(self, longest_prompt: int) -> None:
        """Refuse a run that can't fit `execution.memory_gb`, or warn of one that may not fit."""
        limit = self.config.sampling.max_new_tokens
        self.expect_prompts(longest_prompt)
        recompute = self.config.execution.gradient_checkpointing is not False
        update = self.costs.training_pass([(longest_prompt, [limit])], recompute)
        peak = self._fixed["update"] + update
        if self.config.sampler.runs_policy:
            peak = max(peak, self.estimate_sampling(longest_prompt, 1))
        if (needed := self.overhead + self.resident + peak) <= (budget := self.budget):
            return
        message = (
            f"One sample of {longest_prompt:,} + {limit:,} tokens needs about "
            f"{needed / 1e9:.1f} GB, of which the weights and the optimiser take "
            f"{self.resident / 1e9:.1f}. The device has {budget / 1e9:.1f} GB. {self.advice}"
        )
        if self.config.execution.memory_gb:
            raise UserError(message)
        console.warn(message)

    def is_tight_for_heap(self, longest_prompt: int) -> bool:
        """Say whether a CPU's heap could pass the budget, through the holes between tensors."""
        grpo, limit = self.config.grpo, self.config.sampling.max_new_tokens
        rollouts = min(max(self.tuning.max_pass_tokens // limit, 1), grpo.full_group_size)
        group = self.costs.sampled_group(longest_prompt, grpo.full_group_size)
        needs = {
            "update": self.costs.training_pass([(longest_prompt, [limit] * rollouts)], False),
            "sampling": grpo.prompts_per_step * group,
        }
        is_tight = any(_HEAP_GROWTH * size > self._room(phase) for phase, size in needs.items())
        return is_tight and not self.tuning.is_gpu

    def reserve_for_sampling(self, size: int) -> bool:
        """Set bytes aside for faster sampling, if the update can easily do without them."""
        longest = self.costs.training_pass(
            [(0, [self.config.sampling.max_new_tokens])], recompute=True
        )
        if fits := size + max(size, longest) < self._room("update"):
            self.overhead += size
        return fits

    def micro_batch_limit(self, groups: Sequence[Group], size: int | None) -> MicroBatchLimit:
        if size or not groups:
            return replace(super().micro_batch_limit(groups, size), tokens=self._tokens)
        shapes = [_shape(group.example, group.rollouts) for group in groups]
        room, recompute = self._room("update"), self.config.execution.gradient_checkpointing
        if recompute is None:
            recompute = any(
                self.costs.training_pass([self._worth_a_pass(*x)], False) > room for x in shapes
            )
        room = max(room - self.costs.training_pass([], recompute), 1)
        # Smaller passes are no slower, unless they compute a long prompt again and again.
        tokens = max(min(prompt + sum(lengths), 8 * prompt) for prompt, lengths in shapes)
        tokens = max(tokens, self.tuning.max_pass_tokens) >> self.halvings["update"] or 1
        shared = self.backend.shares_prompts

        def prompt_cost(example: Any) -> float:
            return example.length * max(self.costs.prompt_token(recompute) / room, shared / tokens)

        def rollout_cost(example: Any, rollout: Rollout) -> float:
            prompt, length = example.length, _length(example, rollout)
            computed = length if shared else prompt + length
            return max(self.costs.rollout(prompt, length, recompute) / room, computed / tokens)

        return MicroBatchLimit(None, prompt_cost, rollout_cost, self._tokens)

    def _tokens(self, group: Group) -> list[float]:
        """Return the tokens that each rollout has computed, with its share of the prompt's."""
        prompt, lengths = _shape(group.example, group.rollouts)
        sharers = len(lengths) if self.backend.shares_prompts else 1
        return [length + prompt / sharers for length in lengths]

    def recomputes(self, examples: Sequence[Any], rollouts: Sequence[Sequence[Rollout]]) -> bool:
        if (forced := self.config.execution.gradient_checkpointing) is not None:
            return forced
        return self.costs.training_pass([*map(_shape, examples, rollouts)], False) > self._room(
            "update"
        )

    def sampling_limits(self) -> SamplingLimits:
        """Give the rows and a pass's tokens each a share of the room, and the pages the rest.

        However little is left, one sample fits the pool. `check` has refused or warned of that.
        """
        costs, halvings = self.costs, self.halvings["sampling"]
        room = self._room("sampling")
        size = self.config.sampling.batch_size
        usual = self.tuning.max_rows_ahead if self._samples_ahead else self.tuning.max_sampled_rows
        most_rows = max((size or usual) >> halvings, 1)

        def rows_within(share: float, row: float) -> int:
            return most_rows if size else max(min(int(share * room / row), most_rows), 1)

        rows = rows_within(_SHARE_OF_A_PASS, costs.decoding_row)
        tokens = int(_SHARE_OF_A_PASS * room / max(costs.prefill_token, 1))
        tokens = max(min(tokens, self.tuning.max_pass_tokens >> halvings), _LEAST_PASS_TOKENS)
        for_pages = room - rows * costs.decoding_row - tokens * costs.prefill_token
        if self._samples_ahead:
            for_pages = min(for_pages, _SHARE_KEPT_AHEAD * room)
        paged_tokens = max(for_pages / costs.paged_token, self._longest_sample)
        pages = math.ceil(paged_tokens / self.tuning.page_size)
        return SamplingLimits(rows, pages, tokens, lambda n: rows_within(1, costs.wave_row(n)))

    def estimate_pass(self, examples: Sequence[Any], rollouts: GroupedRollouts) -> float:
        """Return the bytes that the plan expects a training pass's activations to take."""
        shapes = [*map(_shape, examples, rollouts)]
        return self.costs.training_pass(shapes, self.recomputes(examples, rollouts))

    def estimate_sampling(self, prompt: int, rows: int) -> float:
        """Return the bytes that the plan expects a prompt's rows to add to the resident ones."""
        return self._fixed["sampling"] + self.costs.sampled_group(prompt, rows)

    def kept_by_engine(self) -> float:
        """Return the most bytes that the local engine holds on to during the update.

        Those are its graphs' tensors, and the pages of requests that were begun ahead.
        """
        if not (self.config.sampler.runs_policy and self.backend.shares_prompts):
            return 0
        limits = self.sampling_limits()
        records = self.tuning.is_gpu and self.config.execution.cuda_graphs
        tokens = min(
            limits.pages * self.tuning.page_size, CACHE_GROWTH * limits.rows * self._longest_sample
        )
        pages = self._samples_ahead * tokens * self.costs.model.cache(1)
        return records * limits.rows * self.costs.decoding_row + pages

    def uncounted(self, phase: str) -> float:
        """Return the bytes to add to a count of one process's tensors, to get a rank's peak."""
        in_update = self.kept_by_engine() - self._sharded_away
        return self.overhead + self._rank_difference + (phase == "update") * in_update

    def _room(self, phase: Any) -> float:
        """Return the bytes that a phase may spend on tokens."""
        free = self.budget * self.tuning.usable_share - self.overhead - self.resident
        kept = self.kept_by_engine() if phase == "update" else 0
        return (free - self._fixed[phase] - kept) / 2 ** self.halvings[phase]

    def _worth_a_pass(self, prompt: int, lengths: list[int]) -> tuple[int, list[int]]:
        """Return the least of a group that a pass has to hold to beat recomputing activations."""
        held: list[int] = []
        for length in sorted(lengths, reverse=True):
            if not held or sum(held) < max(2 * prompt, self.tuning.min_pass_tokens):
                held.append(length)
        return prompt, held


def _shape(example: Any, rollouts: Sequence[Rollout]) -> tuple[int, list[int]]:
    """Return the length of an example's prompt, and those of its rollouts."""
    return example.length, [_length(example, rollout) for rollout in rollouts]


def _length(example: Any, rollout: Rollout) -> int:
    """Return the tokens that a rollout adds to its example's prompt, with its images expanded."""
    length, previous = len(rollout.actions), example
    for _, context in rollout.contexts:
        extends = context.tokens[: len(previous.tokens)] == previous.tokens
        length += context.length - extends * previous.length
        previous = context
    return max(length, 1)
