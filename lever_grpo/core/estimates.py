"""Mean scores of held-out examples, with 95% confidence intervals."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import scipy  # which loads `stats` when it is used, so that a command can start without it

from lever_grpo.core.rollouts import SET, Prediction

Range = tuple[float, float]  # the least and the most


@dataclass(frozen=True)
class Estimate:
    """A mean, with the `low` and `high` ends of its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes zero, which makes a difference significant."""
        return self.low > 0 or self.high < 0

    def within(self, possible: Range) -> Self:
        """Return the estimate with its interval cut to the range of possible values."""
        return replace(self, low=max(self.low, possible[0]), high=min(self.high, possible[1]))


def summarise(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Return each score's mean over the scored examples, and that of each task and named set.

    `examples` is the number of predictions, and `unscored` the fraction that have no scores.
    """
    metrics = _mean_scores(predictions)
    for task, of_task in by_task(predictions).items():
        metrics |= {f"task/{task}/{name}": x for name, x in _mean_scores(of_task).items()}
    for set_name, in_set in by_set(predictions).items():
        metrics |= {f"set/{set_name}/{name}": x for name, x in _mean_scores(in_set).items()}
    return metrics


def by_task(predictions: Sequence[Prediction]) -> dict[str, list[Prediction]]:
    """Return the predictions of each task. It is empty if there is only one task."""
    tasks = sorted({prediction.task for prediction in predictions})
    return {task: [x for x in predictions if x.task == task] for task in tasks if len(tasks) > 1}


def by_set(predictions: Sequence[Prediction]) -> dict[str, list[Prediction]]:
    """Return the predictions of each named held-out set. It is empty if there is only one set."""
    sets: dict[str, list[Prediction]] = {}
    for prediction in predictions:
        if name := prediction.details.get(SET):
            sets.setdefault(name, []).append(prediction)
    return sets


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Return the share of all choices of k samples that hold a correct one.

    That is an unbiased estimate of pass@k (Chen et al., 2021).
    """
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def is_share(score: str) -> bool:
    """Say whether a score is a share of right answers, which is shown in percent."""
    is_accuracy = score == "accuracy" or (score.endswith("/accuracy") and "terms/" not in score)
    return is_accuracy or score.startswith(("avg@", "pass@"))


def format_score(value: float, score: str) -> str:
    """Format a value of a score, in percent if it is a share."""
    return f"{100 * value:.1f}" if is_share(score) else f"{value:.3f}"


def _mean_scores(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Return each score's mean, the number of examples, and the fraction left unscored."""
    names = dict.fromkeys(name for pred in predictions for name in pred.scores)
    return {
        **{name: fmean(scores_of(predictions, name).values()) for name in names},
        "examples": len(predictions),
        "unscored": fmean(not pred.scores for pred in predictions),
    }


def mean_if_any(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def scores_of(predictions: Sequence[Prediction], name: str) -> dict[int, float]:
    """Return the score called `name` by example id, leaving out the predictions that lack it.

    A share of right answers leaves out none, and counts an unscored prediction as wrong.
    """
    scores = {pred.id: pred.scores[name] for pred in predictions if name in pred.scores}
    return {pred.id: 0.0 for pred in predictions} | scores if scores and is_share(name) else scores


def score_range(values: Iterable[float]) -> Range:
    """Return the least and the most that a score can be, as far as its values show.

    Right-or-wrong scores range from 0 to 1. One that never varies is measured from 0.
    """
    low, high = min(values := list(values)), max(values)
    if low >= 0 and high <= 1 and (low == high or set(values) <= {0, 1}):
        return 0.0, 1.0
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def estimate(values: Sequence[float], possible: Range | None = None) -> Estimate:
    """Return the mean of `values` with its 95% interval, given the range of the score.

    Right-or-wrong scores get Clopper and Pearson's exact interval. A range that is only what has
    been seen does not bound the mean, so the interval is cut at the whole numbers around it.
    """
    possible = possible or score_range(values)
    if possible == (0, 1) and set(values) <= {0, 1}:
        low, high = scipy.stats.binomtest(round(sum(values)), len(values)).proportion_ci()
        return Estimate(fmean(values), float(low), float(high))
    found = _adjusted_t_interval(values, possible, confidence=0.95)
    return found.within((math.floor(possible[0]), math.ceil(possible[1])))


def paired_gain(
    after: Mapping[int, float], before: Mapping[int, float], confidence: float = 0.95
) -> Estimate:
    """Estimate the mean of `after - before` over the example ids that both mappings hold.

    For right-or-wrong scores, the interval excludes 0 only if the exact sign test does too.
    """
    scores = [*after.values(), *before.values()] or [0.0]
    low, high = score_range(scores)
    gaps = [after[i] - before[i] for i in after if i in before] or [0.0]
    widest = low - high, high - low
    gain = _adjusted_t_interval(gaps, widest, confidence).within(widest)
    if gain.is_significant and set(scores) <= {0, 1}:
        sign_test = scipy.stats.binomtest(gaps.count(1), len(gaps) - gaps.count(0))
        if sign_test.pvalue > 1 - confidence:
            return Estimate(gain.mean, min(gain.low, 0), max(gain.high, 0))
    return gain


def _adjusted_t_interval(values: Sequence[float], possible: Range, confidence: float) -> Estimate:
    """Return the mean with Student's interval, as if there were one more value at each extreme.

    The two keep a handful of changes, or scores that are all alike, from being taken for certain.
    For paired right-or-wrong scores this is Bonett and Price's interval.
    """
    padded, mean = [*values, *possible], fmean(values)
    margin = scipy.stats.t.ppf((1 + confidence) / 2, len(padded) - 1) * scipy.stats.sem(padded)
    low, high = float(fmean(padded) - margin), float(fmean(padded) + margin)
    return Estimate(mean, min(low, mean), max(high, mean))
