"""The likeliest reason why GRPO showed no gain on the test data, read from its own steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import scipy

from lever_grpo.core.estimates import Estimate, mean_if_any
from lever_grpo.diagnostics.finding import Finding
from lever_grpo.runs.results import Results, format_gain

# These are shares of the samples, or of the way from a stored group's mean reward to its best.
_SOLVED_AT_FIRST, _SOLVED_AT_LAST = 0.9, 0.96
_FEW_LIVE = 0.2
_WORTHWHILE = 0.02  # two points
_FEWEST_STEPS = 4
Steps = Sequence[Mapping[str, Any]]


def explain_no_gain(results: Results, logged_steps: Steps) -> list[Finding]:
    """Say why a finished run's GRPO has no gain beyond noise, for each task of a mix."""
    score, steps = results.main_score, [x for x in logged_steps if x["stage"] == "grpo"]
    by_task = {"": (results.gain(score), steps)}
    if results.task_gains():
        by_task = {
            task: (gain, [_of_task(step, task) for step in steps])
            for task, gain in results.task_gains().items()
        }
    last = results.stages.get("grpo", {}).get("validations", [{}])[-1]
    is_static = last.get("outputs_changed") == 0
    found = ((task, _explain(score, *evidence, is_static)) for task, evidence in by_task.items())
    return [replace(finding, topic=task) for task, finding in found if finding]


def _of_task(step: Mapping[str, Any], task: str) -> dict[str, Any]:
    """Return a step's metrics, with those of one task in the place of the overall ones."""
    prefix = f"task/{task}/"
    own = {key.removeprefix(prefix): x for key, x in step.items() if key.startswith(prefix)}
    return {"online": step.get("online"), **own}


def _explain(score: str, gain: Estimate | None, steps: Steps, is_static: bool) -> Finding | None:
    steps = [step for step in steps if step.get("reward/mean") is not None]
    if not steps or not (steps[0].get("online") or "reward/expected" in steps[0]):
        return None  # the stored groups' own rewards never change
    if (gain and gain.low > 0) or len(steps) < _FEWEST_STEPS:
        return None
    quarter = max(len(steps) // 4, 2)
    at_first, evidence = _share_solved(steps[:quarter])
    at_last, _ = _share_solved(steps[-quarter:])
    # If GRPO has left the rest unsolved, then larger steps or more of them may still gain it.
    if at_first >= _SOLVED_AT_FIRST and at_last >= _SOLVED_AT_LAST:
        return _finding(
            "nothing_to_learn",
            f"In GRPO's first steps, {evidence}.",
            "The training rows were learned before GRPO, so they have little left to teach.",
            "Add new or harder training rows. More or larger steps can gain only the "
            f"{1 - min(at_last, 1):.0%} that is left of these.",
        )
    if (live := fmean(step["groups/live"] for step in steps)) < _FEW_LIVE:
        return _finding(
            "dead_groups",
            f"Only {live:.0%} of the groups had rewards that differ.",
            "Tied groups teach nothing.",
            "Raise sampling.temperature or grpo.group_size, or set curriculum=adaptive.",
        )
    first, last, has_risen = _trend([x.get("reward/expected") or x["reward/mean"] for x in steps])
    training = f"Training reward went from {first:.3g} to {last:.3g} in {len(steps)} steps"
    if not has_risen and is_static:
        return _finding(
            "not_learning",
            f"{training}, and no validation output has changed.",
            "The steps were too small or too few to change a decision.",
            "Try ten times the learning rate, or train more weights.",
        )
    if not has_risen:
        return _finding(
            "not_learning",
            f"{training}, which is no rise beyond noise.",
            "Even on its own rows GRPO has gained little: it had too few samples, steps of the "
            "wrong size, or too few weights to train.",
            "Try more steps, other learning rates with --multirun sweep=lr, or more weights.",
        )
    held_out = f"test {score} changed by {format_gain(gain, score)}" if gain else "validation fell"
    if gain and gain.mean >= _WORTHWHILE:
        return _finding(
            "too_few_test_rows",
            f"{training}, and {held_out}.",
            "A gain of that size can't be told from noise on these test rows.",
            "Use four times as many test rows, or train for longer.",
        )
    return _finding(
        "no_transfer",
        f"{training}, while {held_out}.",
        "What GRPO learned holds for its own rows or samples, and not for greedy held-out answers.",
        "Add training rows. eval.samples=8 shows whether sampled answers have improved.",
    )


def _share_solved(steps: Steps) -> tuple[float, str]:
    """Return how much of their rows these steps had solved, and the evidence in words."""
    if steps[0].get("online"):
        correct = fmean(step["reward/correct"] for step in steps)
        return correct, f"{correct:.0%} of the samples were correct"
    names = "reward/mean", "reward/expected", "reward/best"
    mean, expected, best = (mean_if_any(x.get(name) for x in steps) or 0 for name in names)
    evidence = (
        f"the policy already earned {expected:.3g} on the stored groups, "
        f"whose mean is {mean:.3g} and whose best samples have {best:.3g}"
    )
    return (expected - mean) / (best - mean) if best > mean else 0, evidence


def _trend(rewards: Sequence[float]) -> tuple[float, float, bool]:
    """Return the means of the first and the last third, and whether the line rises beyond noise."""
    third = len(rewards) // 3
    line = scipy.stats.linregress(range(len(rewards)), rewards, alternative="greater")
    return fmean(rewards[:third]), fmean(rewards[-third:]), bool(line.pvalue < 0.05)


def _finding(code: str, evidence: str, cause: str, action: str) -> Finding:
    return Finding(code, "warn", evidence, cause, action, when="after GRPO")
