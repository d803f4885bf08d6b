"""The selector's rewards. Each turns the evidence about one selection into named terms.

The evidence has `correct` (0 or 1), `accuracy`, `probability` (the reader's, of the true answer)
and `relevance`, as far as they are known.
"""

import math
from collections.abc import Callable, Mapping
from numbers import Real

from lever_grpo.config.selector import SelectorReward
from lever_grpo.config.source_code import code_hash
from lever_grpo.core.rollouts import RewardResult
from lever_grpo.errors import UserError

Evidence = Mapping[str, float]
Terms = dict[str, float]
Reward = Callable[[Evidence], Terms | float | None]

_EVIDENCE_FIELDS = ("correct", "accuracy", "probability", "relevance")


def hard_only(evidence: Evidence, hard_weight: float = 1.0) -> Terms:
    """Reward a selection only for whether the reader's answer was correct."""
    return {"hard": hard_weight * evidence["correct"]}


def soft_only(evidence: Evidence, soft_weight: float = 1.0) -> Terms:
    """Reward a selection only for the accuracy of the reader's answer, which may be partial."""
    return {"soft": soft_weight * evidence["accuracy"]}


def hard_plus_soft(evidence: Evidence, hard_weight: float = 1.0, soft_weight: float = 1.0) -> Terms:
    """Reward a selection for the correctness plus the accuracy of the reader's answer."""
    return hard_only(evidence, hard_weight) | soft_only(evidence, soft_weight)


def separated(evidence: Evidence, hard_weight: float = 1.0, soft_weight: float = 1.0) -> Terms:
    """Reward correctness twice over, plus accuracy, to set right answers apart from wrong ones."""
    return hard_plus_soft(evidence, 2 * hard_weight, soft_weight)


def hard_plus_gtprob(
    evidence: Evidence, hard_weight: float = 1.0, soft_weight: float = 1.0
) -> Terms:
    """Reward correctness plus the probability that the reader gives the true answer."""
    return hard_only(evidence, hard_weight) | {"probability": soft_weight * evidence["probability"]}


def hard_plus_gtprob_plus_rel(
    evidence: Evidence, hard_weight: float = 1.0, soft_weight: float = 1.0, rel_weight: float = 0.1
) -> Terms:
    """Reward correctness, the true answer's probability and, for a wrong answer, its relevance."""
    shaping = 0.0 if evidence["correct"] else rel_weight * evidence["relevance"]
    return hard_plus_gtprob(evidence, hard_weight, soft_weight) | {"relevance": shaping}


REWARDS: dict[str, Callable[..., Terms]] = {
    "hard_plus_soft": hard_plus_soft,
    "separated": separated,
    "hard_only": hard_only,
    "soft_only": soft_only,
    "hard_plus_gtprob": hard_plus_gtprob,
    "hard_plus_gtprob_plus_rel": hard_plus_gtprob_plus_rel,
}


def reward_identity(settings: SelectorReward) -> object:
    """Return JSON values that change with a reward's code and with its settings."""
    function = code_hash(settings.name) if settings.is_own else settings.name
    return function, settings.model_dump(exclude={"name"})


def compute_reward(reward: Reward, evidence: Evidence | None) -> RewardResult:
    """Apply a reward function to the evidence, and sum its terms into a `RewardResult`.

    The result is unscored if there is no evidence, or the function gives None or NaN. Raises
    `KeyError`, with the field's name, if the function needs a field that the evidence lacks.
    """
    value = None if evidence is None else reward(evidence)
    if evidence is None or value is None:
        return RewardResult(None)
    terms = value if isinstance(value, dict) else {"total": value}
    if not all(isinstance(term, Real) and not math.isinf(term) for term in terms.values()):
        raise UserError(f"The reward function gave {value!r}, which is not a finite number.")
    total = float(sum(terms.values()))
    if math.isnan(total):
        return RewardResult(None)
    terms = {name: float(term) for name, term in terms.items()}
    return RewardResult(total, bool(evidence.get("correct")), terms)


def needs_probability(reward: Reward) -> bool:
    """Return whether a reward function reads `probability`, by calling it without that field."""
    try:
        for level in (0.0, 1.0):
            reward({field: level for field in _EVIDENCE_FIELDS if field != "probability"})
    except KeyError:
        return True
    return False
