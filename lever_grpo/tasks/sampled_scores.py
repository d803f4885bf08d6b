"""Evaluation by sampling: each held-out example's avg@K and pass@K."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from lever_grpo.config.schema import Config
from lever_grpo.core.estimates import pass_at_k
from lever_grpo.core.rollouts import SAMPLES, Group, Prediction, RewardResult
from lever_grpo.core.seeds import derive_seed
from lever_grpo.episodes.runner import Runner
from lever_grpo.runtime import console
from lever_grpo.tasks.protocol import Task

_ROLLOUTS_AT_ONCE = 2048  # the sampler divides them further to fit


def with_sampled_scores(
    predictions: Sequence[Prediction],
    examples: Sequence[Any],
    task: Task[Any],
    runner: Runner[Any],
    config: Config,
) -> list[Prediction]:
    """Sample each example `eval.samples` times, and add the results to its greedy prediction.

    An example has the same seed at every evaluation, so that two of them differ by the weights.
    """
    count, groups = config.eval.samples, list[Group]()
    size = max(_ROLLOUTS_AT_ONCE // count, 1)
    with console.progress(f"Sampling {count} of each", len(examples)) as advance:
        for start in range(0, len(examples), size):
            batch = examples[start : start + size]
            seeds = [derive_seed(config.seed, "evaluation", example.id) for example in batch]
            rollouts = runner.rollouts(batch, count, seeds, config.eval_temperature)
            groups += map(Group, batch, rollouts, task.compute_rewards(batch, rollouts, seeds))
            advance(len(batch))
    return [_with_samples(*pair, task) for pair in zip(predictions, groups, strict=True)]


def _with_samples(prediction: Prediction, group: Group, task: Task[Any]) -> Prediction:
    _, texts = task.texts(group.example, group.rollouts)
    pairs = zip(texts, group.results, strict=True)
    samples = [{"output": text, "reward": x.reward, "correct": x.correct} for text, x in pairs]
    scores = prediction.scores and prediction.scores | sampled_scores(group.results)
    return replace(prediction, scores=scores, details=prediction.details | {SAMPLES: samples})


def sampled_scores(results: Sequence[RewardResult]) -> dict[str, float]:
    """Return avg@K and reward@K of K samples, and pass@k for K and each power of 2 below it.

    A sample without a reward counts as wrong, and is left out of the mean reward.
    """
    count, rewards = len(results), [x.reward for x in results if x.reward is not None]
    if not rewards:
        return {}
    correct = sum(result.correct for result in results)
    sizes = [*(2**power for power in range((count - 1).bit_length())), count]
    return {
        f"avg@{count}": correct / count,
        **{f"pass@{k}": pass_at_k(count, correct, k) for k in sizes},
        f"reward@{count}": fmean(rewards),
    }
