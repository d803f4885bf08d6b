"""A comparison's headline."""

from collections import Counter
from typing import Any, get_args

from lever_grpo.sweeps.comparison.effects import Effect
from lever_grpo.sweeps.comparison.inference import Answer
from lever_grpo.sweeps.comparison.statements import counted
from lever_grpo.sweeps.comparison.table import Comparison

_CLEAR = ("better", "worse")


def verdict(comparison: Comparison) -> str:
    """Name the best arm that clearly differs, count the answers, and count the runs in trouble."""
    (base, *others), scores = comparison.rows, comparison.scores
    assert base.mean is not None
    counts = Counter(row.answer for row in others)
    margin = f"{comparison.design.margin:g}{scores.unit}"
    clear = {
        row.arm.name: row.difference for row in others if row.difference and row.answer in _CLEAR
    }
    if comparison.is_factorial:
        sentences, others = _factor_verdict(comparison), []
    elif not others:
        sentences = [f"There is one arm, with {scores.title} {scores.format_estimate(base.mean)}."]
    elif clear:
        name, best = max(clear.items(), key=lambda item: scores.sign * item[1].mean)
        size = f"{scores.format_estimate(best.interval, signed=True)}{scores.unit}"
        sentences = [f"{name} is {best.answer} than {base.arm.name}: {size} of {scores.title}."]
    elif counts["not comparable"] == len(others):
        sentences = [f"The arms can't be compared: their {scores.title} is defined differently."]
    elif counts["the same"] == len(others):
        subject = "Every arm" if len(others) > 1 else others[0].arm.name
        sentences = [f"{subject} is the same as {base.arm.name}, within {margin}."]
    elif len(others) == 1:
        sentences = [f"{others[0].arm.name} is unresolved against {base.arm.name}."]
    else:
        sentences = [f"No arm has been found better or worse than {base.arm.name}."]
    if len(others) > 1 and counts["the same"] < len(others):
        answers: tuple[Any, ...] = (*get_args(Answer), "not comparable")
        tally = ", ".join(f"{counts[x]} {x}" for x in answers if counts[x])
        tally = tally.replace("the same", f"the same within {margin}")
        sentences.append(f"Of the {len(others)} arms beside it: {tally}.")
    if scores.budget:
        sentences.append(f"All are judged at {scores.budget:,.0f} {scores.at}.")
    if comparison.tuning:
        sentences.append(f"Each arm has its own best {' and '.join(comparison.tuning.keys)}.")
    troubled = sum(len(arm.troubles) for arm in comparison.arms)
    if troubled:
        sentences.append(
            f"{counted(troubled, 'run')} stopped, crashed, collapsed or gamed the reward."
        )
    if missing := sum(len(seeds) for x in comparison.sweeps for seeds in x.missing().values()):
        planned = sum(len(sweep.jobs) for sweep in comparison.sweeps)
        sentences.append(f"{missing} of the {planned} jobs have not run.")
    return " ".join(sentences)


def _factor_verdict(comparison: Comparison) -> list[str]:
    """Say which factors mattered, the one with the largest clear effect first."""
    scores, by_factor = comparison.scores, dict[str, list[Effect]]()
    for effect in sorted(
        comparison.effects, key=lambda x: (x.answer not in _CLEAR, -abs(x.difference.mean))
    ):
        by_factor.setdefault(effect.factor, []).append(effect)
    sentences = []
    for factor, effects in by_factor.items():
        top = effects[0]
        name = f"The learning rate ({factor})" if factor.endswith(".lr") else factor
        size = f"{scores.format_estimate(top.difference.interval, signed=True)}{scores.unit}"
        if top.answer in _CLEAR:
            change = (
                f"{top.level} is {top.answer} than {top.reference}, at {size} of {scores.title}"
            )
            sentences.append(f"{name} mattered: {change}.")
        elif all(effect.answer == "the same" for effect in effects):
            margin = f"{comparison.design.margin:g}{scores.unit}"
            sentences.append(f"{name} did not matter, within {margin}.")
        else:
            sentences.append(
                f"{name} is unresolved: {top.level} differs from {top.reference} by {size} "
                f"of {scores.title}."
            )
    pairs = dict.fromkeys(f"{x.effect.factor} and {x.at.factor}" for x in comparison.interactions)
    return sentences + [f"{pair} interact." for pair in pairs]
