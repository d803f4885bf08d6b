"""The task for a language model: prompts whose completions are scored by reward functions."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from PIL.Image import Image
from transformers import TrainerState

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import SET, Group, GroupedRollouts, Prediction, RewardResult, Rollout
from lever_grpo.core.seeds import random_for
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.clips import VideoClip
from lever_grpo.data.media import Medium
from lever_grpo.data.rows import plain_fields
from lever_grpo.data.splits import Splits, fingerprint
from lever_grpo.episodes.episode_text import episode_text
from lever_grpo.episodes.examples import PromptExample, build_examples
from lever_grpo.episodes.rewards.batch_builder import RewardBatchBuilder
from lever_grpo.episodes.rewards.combined import Rewards, strip_thinking
from lever_grpo.episodes.rewards.graders import graders
from lever_grpo.episodes.runner import OnGroup, Runner
from lever_grpo.errors import UserError
from lever_grpo.policies.protocol import Policy
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.runtime import console
from lever_grpo.tasks.chat.spec import Baseline, TaskSpec
from lever_grpo.tasks.chat.targets import median_length, target_groups
from lever_grpo.tasks.protocol import Predictor, Task

_SAMPLE_ROWS = 64  # training rows that stand for all, in lengths and probes
_MEASURED = 256  # prompts that are tokenised to find the longest
_EVALUATED_AT_ONCE = 512  # examples; the sampler divides them further to fit


class ChatTask(Task[PromptExample]):
    """Rendered prompts in three splits, with their reward functions and SFT targets."""

    def __init__(
        self,
        config: LanguageConfig,
        spec: TaskSpec,
        splits: Splits[ChatRow],
        renderer: Renderer,
        rewards: Rewards,
        prompt_limit: int,
    ) -> None:
        self.config, self.spec, self.renderer, self.rewards = config, spec, renderer, rewards
        self.train, self.val, self.test = (
            build_examples(rows, renderer, prompt_limit, config.data, config.cache_dir)
            for rows in (splits.train, *map(_without_segments, (splits.val, splits.test)))
        )
        self.fingerprint = splits.fingerprint
        self.scored_by = f"from greedy completions, graded by {', '.join(rewards.functions)}"
        self.headline, self.trade_off = spec.headline or (), spec.trade_off
        self.draws_answers, self.accuracy_terms = bool(spec.illustrate), rewards.accuracy_names
        self.state = TrainerState(epoch=0, max_steps=config.grpo.max_steps or 1)
        self.has_media = splits.has_media or config.environment.images
        column_names = list(dict.fromkeys(name for row in splits for name in row.columns))
        self._reward_batches = RewardBatchBuilder(
            config, renderer, column_names, self.has_media, self.state
        )
        judged = set(config.judge.tasks or ())
        if unknown := judged and judged - {row.task for row in splits}:
            raise UserError(f"judge.tasks names {', '.join(unknown)}, which no row belongs to.")
        self.leaks, self.reward_weights = splits.leaks, rewards.weights
        self.target_length = median_length(self.train[:_SAMPLE_ROWS], renderer)
        self._max_tokens = prompt_limit + config.sampling.max_new_tokens
        # Targets that are costly are made when SFT asks, and only for the rows that it gets to.
        sft_rows = config.sft.max_steps * config.sft.prompts_per_step
        self._sft_examples = self.train[:sft_rows] if spec.target else self.train
        self._targets: list[Group] = []
        if config.sft.max_steps and self.train and not spec.target:
            self.stored_groups()  # so that a bad target is reported before anything starts

    @cached_property
    def longest_prompt(self) -> int:
        """The length in tokens of the longest prompt, among those that look longest untokenised."""
        examples = itertools.chain(self.train, self.val, self.test)
        likeliest = heapq.nlargest(_MEASURED, examples, key=lambda example: example.length_bound)
        longest = max(example.length for example in likeliest)
        return longest + self.config.environment.added_prompt_tokens

    @property
    def longest_sequence(self) -> int:
        """About the most tokens that a prompt and its completion or SFT target come to."""
        rows = (example.row for example in self.train if self.config.sft.max_steps)
        texts = (episode_text(x.dialogue.messages) if x.dialogue else x.completion for x in rows)
        target = max(filter(None, texts), key=len, default="")
        target_length = len(self.renderer.tokenizer(target, verbose=False).input_ids)
        return self.longest_prompt + max(self.config.sampling.max_new_tokens, target_length)

    def begin_step(self, step: int, steps: int, epoch: int) -> None:
        self.state.global_step, self.state.max_steps, self.state.epoch = step, steps, epoch

    def augment(self, example: PromptExample, seed_key: object) -> PromptExample:
        clips = [medium for medium in example.media if isinstance(medium, VideoClip)]
        if not any(clip.segments for clip in clips):
            return example
        rng = random_for(self.config.seed, "frames", seed_key)
        return replace(example, media=tuple(clip.for_training(rng) for clip in clips))

    def compute_rewards(
        self,
        examples: Sequence[PromptExample],
        rollouts: GroupedRollouts,
        seeds: Sequence[int] = (),
    ) -> list[list[RewardResult]]:
        results = self.rewards(self._reward_batches.build(examples, rollouts, seeds))
        for group, of_group in zip(rollouts, results, strict=True):
            for i, rollout in enumerate(group):
                if rollout.episode and rollout.episode.is_broken:
                    of_group[i] = RewardResult(None, extras=of_group[i].extras)
        return results

    def early_scoring(self, step: int | None) -> OnGroup[PromptExample] | None:
        def begin(example: PromptExample, rollouts: list[Rollout], seed: int) -> None:
            self.rewards.begin(self._reward_batches.build([example], [rollouts], [seed], step))

        return begin if self.rewards.can_begin else None

    def close(self) -> None:
        self.rewards.cancel()
        if self.spec.workers:
            self.spec.workers.close()

    def graders(self) -> dict[str, object]:
        return graders(self.config, self.rewards)

    def rows_hash(self, examples: Sequence[PromptExample]) -> str:
        return fingerprint([example.row for example in examples])

    def stored_groups(self) -> list[Group]:
        self._targets = self._targets or target_groups(
            self._sft_examples,
            self.spec.target,
            self.renderer,
            self._max_tokens,
            self.config.data.skip_bad_rows,
        )
        return self._targets

    def evaluate(
        self,
        policy: Policy[PromptExample],
        runner: Runner[PromptExample],
        examples: Sequence[PromptExample],
    ) -> list[Prediction]:
        size, predictions = (
            self.config.sampling.batch_size or _EVALUATED_AT_ONCE,
            list[Prediction](),
        )
        with console.progress("Generating", len(examples)) as advance:
            for start in range(0, len(examples), size):
                batch = examples[start : start + size]
                predictions += self._predictions(batch, runner.greedy(batch))
                advance(len(batch))
        return predictions

    def baselines(self) -> Mapping[str, Predictor[PromptExample]]:
        return {name: partial(self._baseline, fit) for name, fit in self.spec.baselines.items()}

    def summarise(self, predictions: Sequence[Prediction]) -> dict[str, float]:
        own = self.spec.metrics(predictions)
        if self.spec.headline is None:
            self.headline = list(own)
        return super().summarise(predictions) | own

    def remarks(self, predictions: Sequence[Prediction]) -> list[str]:
        return self.spec.remarks(predictions)

    def probes(self) -> list[PromptExample]:
        """Return a short and a long prompt, so that there is padding, and one of each medium."""
        by_length = sorted(self.train[:_SAMPLE_ROWS], key=lambda example: example.length)
        by_kind = {
            example.media[0].kind: example for example in reversed(self.train) if example.media
        }
        ends = [by_length[0], by_length[-1]]
        covered = {medium.kind for example in ends for medium in example.media}
        others = [example for kind, example in by_kind.items() if kind not in covered]
        return list(dict.fromkeys(ends + others))

    def other_media(self, example: PromptExample) -> PromptExample | None:
        media = tuple(medium.inverted() for medium in example.media)
        return replace(example, media=media) if media else None

    def junk_rollouts(self, example: PromptExample) -> list[Rollout]:
        if self.config.environment.poses_problems:  # which judges only what was played in it
            return []
        texts = ("", "qzx jvk " * 3)
        return [
            Rollout(self.renderer.encode_completion(example.row.prompt, text)) for text in texts
        ]

    def boundary(self, example: PromptExample, rollout: Rollout) -> str:
        decode, tokens = self.renderer.decode, rollout.at_chosen(rollout.actions)
        parts = [tokens] if len(tokens) <= 12 else [tokens[:8], tokens[-4:]]
        shown = " ... ".join(repr(decode(part)) for part in parts)
        prompt = dict(rollout.contexts).get(0, example)
        return f"the prompt ends {decode(prompt.tokens[-6:])!r}, and the loss covers {shown}"

    def texts(self, example: PromptExample, rollouts: Sequence[Rollout]) -> tuple[str, list[str]]:
        return _input(example, rollouts[:1]), list(map(self._text, rollouts))

    def source(self, example: PromptExample) -> dict[str, Any]:
        return example.row.source | plain_fields({"truth": self.spec.shown_truth(example.row)})

    def drawing(self, example: PromptExample, rollout: Rollout) -> dict[str, Any]:
        return self._details(example, rollout) if self.draws_answers else {}

    def target_and_thought(self, example: PromptExample) -> list[Rollout]:
        row, make = example.row, self.spec.target
        if self.config.environment.has_episodes or row.dialogue:
            return []
        target = make(row) if make else row.completion
        if not target or "</think>" in target:
            return []
        opening = "" if self.renderer.ends_in_think_tag(example.tokens) else "<think>"
        texts = target, f"{opening}Let me see.</think>{target}"
        return [Rollout(self.renderer.encode_completion(row.prompt, text)) for text in texts]

    def pictures(self, example: PromptExample, prediction: Prediction) -> list[Image]:
        if self.spec.illustrate:
            return [self.spec.illustrate(example.row, prediction)]
        images: list[Image] = []
        for medium in example.media:
            if isinstance(medium, VideoClip):
                images += medium.load(self.config.media).frames
            else:
                images.append(medium.load())
        return images

    def limit_stored_groups(self, limit: int) -> None:
        if self.spec.target and self._sft_examples:
            self.stored_share = min(limit / len(self._sft_examples), 1)
            self._sft_examples = self._sft_examples[:limit]

    def _baseline(self, fit: Baseline, examples: Sequence[PromptExample]) -> list[Prediction]:
        """Fit a baseline to the examples' whole split, and score its answers to the examples."""
        first = examples[0]  # they may be one rank's share of their split
        split = self.val if first in self.val[first.id : first.id + 1] else self.test
        answer = fit([example.row for example in split])
        rows = [example.row for example in examples]
        rollouts = [
            Rollout(self.renderer.encode_completion(row.prompt, answer(row))) for row in rows
        ]
        return self._predictions(examples, rollouts)

    def _predictions(
        self, examples: Sequence[PromptExample], rollouts: list[Rollout]
    ) -> list[Prediction]:
        """Score one rollout of each example, and describe each as a prediction."""
        results = self.compute_rewards(examples, [[rollout] for rollout in rollouts])
        predictions = []
        for example, rollout, [result] in zip(examples, rollouts, results, strict=True):
            details = {"input": _input(example, [rollout]), **example.row.source}
            details |= {"output": self._text(rollout)}
            details |= {SET: example.row.set_name} if example.row.set_name else {}
            details |= {**self._details(example, rollout), **result.extras}
            actions, scores = list(rollout.actions), _scores(rollout, result)
            predictions.append(Prediction(example.id, example.task, actions, scores, details))
        return predictions

    def _details(self, example: PromptExample, rollout: Rollout) -> dict[str, Any]:
        """Return what the task makes of a rollout's answer, such as its choice or its mask."""
        reply = rollout.episode.messages if rollout.episode else self._text(rollout)
        [answer] = strip_thinking([reply], [self.renderer.ends_in_think_tag(example.tokens)])
        return self.spec.details(example.row, answer)

    def _text(self, rollout: Rollout) -> str:
        """Return a rollout as text, with all of its turns."""
        if rollout.episode:
            return episode_text(rollout.episode.messages)
        return self.renderer.decode_completion(rollout.actions, self.config.sampling.stop)


def _input(example: PromptExample, rollouts: Sequence[Rollout]) -> str:
    """Return an example's prompt as text, with what these rollouts' environments added to it."""
    added = (rollout.episode.first_observation for rollout in rollouts if rollout.episode)
    return example.row.input + "".join(added)


def _without_segments(rows: Sequence[ChatRow]) -> list[ChatRow]:
    """Return held-out rows with their clips' segments removed, which would give the answer away."""

    def whole(medium: Medium) -> Medium:
        return replace(medium, segments=None) if isinstance(medium, VideoClip) else medium

    return [replace(row, media=tuple(map(whole, row.media))) for row in rows]


def _scores(rollout: Rollout, result: RewardResult) -> dict[str, float]:
    """Return a prediction's scores by name, or none if the rollout has no reward."""
    if result.reward is None:
        return {}
    scores = {"reward": result.reward, "accuracy": float(result.correct)}
    scores |= {"length": rollout.chosen_count, "truncated": float(rollout.truncated)}
    counts = rollout.episode.counts() if rollout.episode else {}
    scores |= {f"episode/{name}": count for name, count in counts.items()}
    return scores | {f"terms/{name}": value for name, value in result.terms.items()}
