"""The metrics of a step's groups, advantages and loss."""

from collections.abc import Mapping, Sequence
from statistics import fmean, pstdev

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lever_grpo.algorithm import is_live
from lever_grpo.algorithm.importance import ImportanceWeights
from lever_grpo.algorithm.loss import Loss, LossInputs
from lever_grpo.core.estimates import mean_if_any
from lever_grpo.core.rollouts import Group, Rollout
from lever_grpo.engine.protocol import Throughput

Metrics = dict[str, float | None]


def group_metrics(groups: Sequence[Group]) -> Metrics:
    """Summarise the groups' rewards and lengths, and with several tasks each task's too."""
    metrics = _summarise(groups)
    tasks = sorted({group.example.task for group in groups})
    for task in tasks if len(tasks) > 1 else ():
        task_metrics = _summarise([group for group in groups if group.example.task == task])
        metrics |= {f"task/{task}/{name}": value for name, value in task_metrics.items()}
    return metrics


def advantage_metrics(advantages: Sequence[Tensor]) -> Metrics:
    """Average the groups' advantage spreads and maxima, in which tied groups count as 0."""
    scored = [values for values in advantages if len(values)]
    spreads = [float(values.std()) if len(values) > 1 else 0 for values in scored]
    return {
        "advantage/std": mean_if_any(spreads),
        "advantage/max": mean_if_any(float(values.max()) for values in scored),
    }


def loss_metrics(
    inputs: LossInputs, loss: Loss, rollouts: Sequence[Rollout], chosen_in_step: int
) -> dict[str, Tensor]:
    """Return a micro-batch's share of the loss, and of each mean over the step's chosen actions."""
    by_action = {"ratio": loss.ratio, "clipped": loss.clipped, "entropy": inputs.entropy}
    if inputs.kl is not None:
        by_action["kl"] = inputs.kl
    if inputs.sampler_log_probs is not None:
        reported = [torch.tensor(rollout.policy_log_probs) for rollout in rollouts]
        padded = pad_sequence(reported, batch_first=True).to(inputs.old_log_probs)
        by_action["logprob_gap"] = (padded - inputs.old_log_probs).abs()
    shares = {k: v.where(inputs.loss_mask, 0).sum() / chosen_in_step for k, v in by_action.items()}
    return {"loss/policy": loss.policy, **shares}


def task_entropies(
    inputs: LossInputs, tasks: Sequence[str], chosen_by_task: Mapping[str, int]
) -> dict[str, Tensor]:
    """Return a micro-batch's share of each task's mean entropy. `tasks` has each row's."""
    by_row = inputs.entropy.where(inputs.loss_mask, 0).sum(1)
    return {
        f"task/{task}/entropy": by_row[[x == task for x in tasks]].sum() / chosen_by_task[task]
        for task in set(tasks)
    }


def importance_metrics(
    importance: ImportanceWeights, mask: Tensor, chosen_in_step: int
) -> dict[str, Tensor]:
    """Return a micro-batch's share of the weights' two moments, and of the truncated share."""
    weights, is_over_limit = importance
    by_action = {"mean": weights, "mean_square": weights**2, "truncated": is_over_limit}
    return {f"importance/{k}": v[mask].sum() / chosen_in_step for k, v in by_action.items()}


def with_effective_sample_size(metrics: Metrics) -> Metrics:
    """Replace the importance weights' mean square by Kish's effective sample size, as a share."""
    metrics = dict(metrics)
    if (mean_square := metrics.pop("importance/mean_square", None)) is not None:
        metrics["importance/ess"] = (
            mean_square and (metrics["importance/mean"] or 0) ** 2 / mean_square
        )
    return metrics


def staleness_metrics(groups: Sequence[Group], weights_version: int, updates: int) -> Metrics:
    """Return the actions' mean and highest age, in batches of this many updates."""
    rollouts = (rollout for group in groups for rollout in group.rollouts)
    versions = [version for rollout in rollouts for version in rollout.at_chosen(rollout.versions)]
    mean, oldest = (fmean(versions), min(versions)) if versions else (weights_version,) * 2
    return {
        "staleness": (weights_version - mean) / updates,
        "staleness/max": (weights_version - oldest) / updates,
    }


def engine_metrics(by_rank: Sequence[Throughput]) -> Metrics:
    """Return the busiest rank's decoding steps, and the tokens of all ranks for each second."""
    tokens = sum(each.tokens for each in by_rank)
    seconds = max(each.seconds for each in by_rank)
    return {
        "engine/decode_steps": max(each.decode_steps for each in by_rank),
        "engine/tokens_per_second": tokens / seconds if seconds else None,
    }


def _summarise(groups: Sequence[Group]) -> Metrics:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    scored = [result for group in groups for result in group.results if result.reward is not None]
    rewards = [result.reward for result in scored if result.reward is not None]
    named_values = [
        {f"logged/{name}": value for name, value in result.metrics.items()}
        | {f"reward/terms/{name}": value for name, value in result.terms.items()}
        for result in scored
    ]
    names = sorted({name for values in named_values for name in values})
    distinct_shares = (len(set(group.rollouts)) / len(group.rollouts) for group in groups)
    counts = [rollout.episode.counts() for rollout in rollouts if rollout.episode]
    correct = sum(result.correct for result in scored)
    return {
        **{name: mean_if_any(values.get(name) for values in named_values) for name in names},
        "reward/mean": mean_if_any(rewards),
        "reward/best": mean_if_any(group.best_reward for group in groups),
        "reward/std": pstdev(rewards) if rewards else None,
        "reward/correct": correct / len(rollouts) if scored else None,
        "reward/unscored": 1 - len(scored) / len(rollouts),
        "groups/count": len(groups),
        "groups/live": mean_if_any(is_live(group.rewards) for group in groups),
        "groups/distinct": mean_if_any(distinct_shares),
        "length/mean": mean_if_any(rollout.chosen_count for rollout in rollouts),
        "length/max": max(rollout.chosen_count for rollout in rollouts),
        "length/truncated": mean_if_any(rollout.truncated for rollout in rollouts),
        **{
            f"episode/{k}": mean_if_any(x[k] for x in counts) for first in counts[:1] for k in first
        },
    }
