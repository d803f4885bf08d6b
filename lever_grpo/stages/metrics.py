"""What a GRPO step's groups and scores looked like."""

from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lever_grpo.algorithm import is_live
from lever_grpo.algorithm.loss import Loss
from lever_grpo.groups import Group, Sample
from lever_grpo.policies.protocol import Scores
from lever_grpo.stages.module import Metrics


def group_metrics(groups: Sequence[Group]) -> Metrics:
    """Over all groups and, when there are several tasks, under `task/NAME/` for each."""
    metrics = _describe(groups)
    tasks = sorted({group.example.task for group in groups})
    for task in tasks if len(tasks) > 1 else ():
        own = [group for group in groups if group.example.task == task]
        metrics |= {f"task/{task}/{name}": value for name, value in _describe(own).items()}
    return metrics


def advantage_metrics(advantages: Sequence[Tensor]) -> Metrics:
    """Taken within each group and then averaged, so that tied groups pull them toward 0."""
    scored = [values for values in advantages if len(values)]
    return {
        "advantage/std": _mean(float(values.std()) if len(values) > 1 else 0 for values in scored),
        "advantage/max": _mean(float(values.max()) for values in scored),
    }


def scoring_metrics(
    loss: Loss, scores: Scores, old: Tensor, samples: Sequence[Sample], rows: list[int]
) -> dict[str, Tensor]:
    """A micro-batch's part of each mean over the actions of `samples`, the whole step's."""
    watched = {"ratio": loss.ratio, "clipped": loss.clipped, "entropy": scores.entropy}
    if scores.kl is not None:
        watched["kl"] = scores.kl
    if sampled := [torch.tensor(own) for row in rows if (own := samples[row].log_probs)]:
        watched["logprob_gap"] = (pad_sequence(sampled, batch_first=True).to(old) - old).abs()
    actions = sum(len(sample.actions) for sample in samples)
    parts = {name: (values * scores.mask).sum() / actions for name, values in watched.items()}
    return {"loss": loss.total, "loss/policy": loss.policy, **parts}


def _describe(groups: Sequence[Group]) -> Metrics:
    samples = [sample for group in groups for sample in group.samples]
    scored = [
        outcome for group in groups for outcome in group.outcomes if outcome.reward is not None
    ]
    rewards = [outcome.reward for outcome in scored if outcome.reward is not None]
    terms = sorted({name for outcome in scored for name in outcome.terms})
    notes = sorted({name for outcome in scored for name in outcome.notes})
    return {
        **{f"logged/{n}": _mean(o.notes[n] for o in scored if n in o.notes) for n in notes},
        "reward/mean": _mean(rewards),
        "reward/std": pstdev(rewards) if rewards else None,
        **{f"reward/terms/{t}": _mean(o.terms[t] for o in scored if t in o.terms) for t in terms},
        "reward/correct": _mean(outcome.correct for outcome in scored),
        "reward/unscored": 1 - len(scored) / len(samples),
        "groups/count": len(groups),
        "groups/live": _mean(is_live(group.rewards) for group in groups),
        "groups/distinct": _mean(len(set(group.samples)) / len(group.samples) for group in groups),
        "length/mean": _mean(len(sample.actions) for sample in samples),
        "length/max": max(len(sample.actions) for sample in samples),
        "length/truncated": _mean(sample.truncated for sample in samples),
    }


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None
