"""A comparison in words: what was measured, what each unresolved arm lacks, and its caveats."""

from collections.abc import Iterator

from lever_grpo.core.estimates import is_share
from lever_grpo.sweeps.comparison.arms import Arm
from lever_grpo.sweeps.comparison.design import looks
from lever_grpo.sweeps.comparison.table import ArmResult, Comparison

_ROOM = 3  # margins: with less to the end of the score's range, the end is named
_MORE_COMPUTE = 1.25
_MOST_EXPLAINED = 8
_SPLIT_NAMES = {"val": "validation", "test": "test"}


def interactions(comparison: Comparison) -> list[str]:
    """Return a sentence for each interaction, or else one on why there are no effects."""
    if len(comparison.factors) > 1 and not comparison.grid:
        return ["The arms are no complete grid with one grader, so no factor's effect is given."]
    return [
        f"The effect of {x.effect.factor}={x.effect.level} changes by "
        f"{comparison.scores.format_estimate(x.difference.interval, signed=True)} when "
        f"{x.at.factor} goes from {x.at.reference} to {x.at.level}."
        for x in comparison.interactions
    ]


def caption(comparison: Comparison) -> str:
    """Return a paper's caption for the main table, which has facts and no advice."""
    margin = f"The margin is {comparison.design.margin:g}{comparison.scores.unit}."
    troubles = [_troubles(arm) for arm in comparison.arms if arm.troubles]
    diverged = [f"Runs of {name} showed divergence." for name in _diverged(comparison)]
    facts = [*_measure(comparison), margin, *troubles, *diverged, *_biases(comparison)]
    return " ".join([*facts, *_edges(comparison)])


def warnings(comparison: Comparison) -> list[str]:
    """Return what a reader must not miss: runs in trouble or left out, and a ceiling or floor."""
    sentences = [_troubles(arm) for arm in comparison.arms if arm.troubles]
    stopped = {run.path for arm in comparison.arms for run in arm.lost.values() if run.stop_code}
    sentences += [
        f"Left out: {path.name}, {reason}"
        for path, reason in comparison.excluded.items()
        if path not in stopped
    ]
    sentences += [
        f"{arm} has not run on seed {', '.join(map(str, seeds))}. The same command continues it."
        for sweep in comparison.sweeps
        for arm, seeds in sweep.missing().items()
    ]
    if names := _diverged(comparison):
        sentences.append(
            f"The doctor warned of divergence in {' and '.join(names)}, as their reports explain. "
            "Their scores count, but a longer run may not hold them."
        )
    sentences += [*_edges(comparison), *_lack_of_room(comparison), *_biases(comparison)]
    return [*sentences, *_unequal_cost(comparison)]


def advice(comparison: Comparison) -> list[str]:
    """Return a sentence for each unresolved arm, on what it lacks."""
    unresolved = [row for row in comparison.rows if row.answer == "unresolved"]
    explained = unresolved if len(unresolved) <= _MOST_EXPLAINED else []  # the table has them all
    sentences = [f"{row.arm.name} is unresolved: {_limit(row)}." for row in explained]
    if any(row.difference and row.difference.noise.seeds == 2 for row in unresolved):
        sentences.append("Two seeds give wide and unsteady intervals. Run three or more.")
    if not comparison.design.max_seeds and any("seed" in needs(row) for row in unresolved):
        sentences.append("With sweep.max_seeds=12, a sweep adds seeds to its unresolved arms.")
    if any("examples" in needs(row) for row in unresolved):
        sentences.append(_how_to_get_examples(comparison))
    return sentences


def needs(row: ArmResult) -> str:
    """Say about how many more seeds or examples would resolve an arm, or return nothing."""
    if row.answer != "unresolved" or row.has_lost_runs or row.difference is None:
        return ""
    noise = row.difference.noise
    if noise.seeds < 2:
        return "2 more seeds"
    if (size := row.difference.size_needed) is None:
        return "a wider margin"
    seeds, examples = size[0] - noise.seeds, int(float(f"{size[1] - noise.examples:.2g}"))
    parts = {"more seed": seeds, "more example": examples}
    return " and ".join(counted(count, noun) for noun, count in parts.items() if count)


def _measure(comparison: Comparison) -> list[str]:
    """Return the sentences that say what was measured, and what the intervals allow for."""
    scores, design = comparison.scores, comparison.design
    splits = " and ".join(_SPLIT_NAMES[split] for split in scores.splits)
    splits += f" ({scores.set_name})" if scores.set_name else ""
    allowed = "the number of arms"
    if design.max_seeds and design.look_count > 1:
        *early, last = looks(design.max_seeds)
        allowed += f" and for looking at {', '.join(map(str, early))} and {last} seeds"
    noise = "seeds and examples" if scores.allows_for_examples else "seeds alone"
    sentences = [
        f"This is {scores.title} on {scores.row_count:,} {splits} examples. The 95% intervals "
        f"allow for {noise}, and those of differences also for {allowed}."
    ]
    if scores.sign < 0:
        sentences.append("Less is better.")
    if scores.budget:
        budget = f"{scores.budget:,.0f} {scores.at}"
        sentences.append(f"Each run is judged at {budget}, between its two nearest validations.")
    if comparison.tuning:
        keys = " and ".join(comparison.tuning.keys)
        sentences.append(f"Each arm's {keys} was chosen on the validation examples.")
    return sentences


def method(comparison: Comparison) -> list[str]:
    """Return the sentences on what was measured, what differs, and where the runs began."""
    scores = comparison.scores
    sentences = _measure(comparison)
    if not scores.known_direction:
        sentences.append(f"More {scores.metric} is taken to be better. If not, give --mode min.")
    sentences.append(f"The keys that differ: {', '.join(comparison.keys) or 'none'}.")
    if levels := comparison.reference_levels:
        listed = ", ".join(f"{name} {scores.format(level)}" for name, level in levels.items())
        sentences.append(f"On the same examples: {listed}.")
    if (
        len(comparison.arms) > 1
        and comparison.runs[0].validations
        and not any(comparison.areas.values())
    ):
        sentences.append("No validation curve has a point between its ends. Lower grpo.eval_every.")
    return sentences


def _how_to_get_examples(comparison: Comparison) -> str:
    """List those ways to more held-out evidence that the runs have not used."""
    scores, config = comparison.scores, comparison.runs[0].config
    cap, test_rows = config["data"]["max_test"], sum(x == "test" for x, _ in scores.examples)
    is_capped = test_rows == (config["data"]["max_split_test"] if cap == "auto" else cap)
    has_test = "test" in scores.splits
    ways = {
        "data.max_test=null takes every test row.": has_test and is_capped,
        "Give data.test more rows.": has_test and not is_capped,
        "To avoid training again, run evaluate on each run, and compare its folders.": has_test,
        "Raise data.max_val, or give data.val more rows.": not has_test,
        "checkpoint.metric=last lets the validation rows count too.": scores.val_has_chosen
        and has_test
        and not comparison.tuning,
        "eval.samples=8 scores each row with less noise.": "@" not in scores.metric
        and not scores.at,
    }
    return " ".join(filter(ways.get, ways))


def _limit(row: ArmResult) -> str:
    if row.has_lost_runs:
        whose = "its" if row.arm.lost else "the baseline's"
        lost = row.arm.lost or row.baseline.lost
        if all(run.stop_code for run in lost.values()):
            return f"{whose} stopped runs have no score. doctor.on_fault=warn lets them finish"
        return f"{whose} unfinished runs have no score. Mend their cause, and run them again"
    if row.difference and row.difference.noise.seeds < 2:
        return "one seed says nothing of the noise between seeds. Run three or more"
    lack = needs(row)
    limits = " and ".join(noun + "s" for noun in ("seed", "example") if noun in lack)
    if not limits:
        return "no feasible number of seeds or examples would do, so it needs a wider sweep.margin"
    limit = f"{limits} are the limit. About {lack} would do"
    gap = row.difference
    if gap and max(-gap.interval.low, gap.interval.high) < gap.design.margin:
        limit += (
            '. Its interval is within the margin, but "the same" also has to rule out changes '
            "that are too rare to have shown up in these examples"
        )
    return limit


def _troubles(arm: Arm) -> str:
    listed = ", ".join(f"seed {seed} {trouble}" for seed, trouble in arm.troubles.items())
    if len(arm.troubles) == len(arm.ended) > 1 and len(kinds := {*arm.troubles.values()}) == 1:
        listed = f"every seed {kinds.pop()}"
    included = " The mean includes those that finished." * any(x in arm.runs for x in arm.troubles)
    return f"In {arm.name}, {listed}.{included}"


def _diverged(comparison: Comparison) -> list[str]:
    """Return the arms whose runs were warned of divergence, and finished all the same."""
    return [
        arm.name
        for arm in comparison.arms
        if any("diverged" in run.finding_codes for run in arm.runs.values())
    ]


def _edges(comparison: Comparison) -> list[str]:
    return comparison.tuning.edges(comparison.options.renamed) if comparison.tuning else []


def _unequal_cost(comparison: Comparison) -> Iterator[str]:
    """Yield a sentence if a better arm's gain may be more compute in disguise."""
    base = comparison.spent(comparison.arms[0])["tokens"]
    if not base or comparison.scores.at:
        return
    better = (row.arm for row in comparison.rows if row.answer == "better")
    ratios = {arm.name: (comparison.spent(arm)["tokens"] or 0) / base for arm in better}
    if costly := [name for name, ratio in ratios.items() if ratio > _MORE_COMPUTE]:
        who = costly[0] if len(costly) == 1 else f"{len(costly)} of the better arms"
        yield (
            f"{who} sampled {'up to ' * (len(costly) > 1)}{max(ratios.values()):.1f} times the "
            "baseline's tokens. compare --at tokens judges all at equal cost."
        )


def _lack_of_room(comparison: Comparison) -> Iterator[str]:
    """Yield a sentence if the arms are at the ceiling, at the floor, or where they started."""
    scores, margin = comparison.scores, comparison.design.margin
    means = [row.mean.mean for row in comparison.rows if row.mean and row.is_comparable]
    levels = comparison.reference_levels
    if len(means) < 2:
        return
    if is_share(scores.metric) and means[0] > 100 - _ROOM * margin:
        yield (
            f"The baseline is near the ceiling, at {scores.format(means[0])}, so no arm has room "
            "to be much better. Use harder data or fewer steps."
        )
    elif is_share(scores.metric) and means[0] < _ROOM * margin:
        yield (
            f"The baseline is near the floor, at {scores.format(means[0])}, so no arm has room "
            "to be much worse. Use easier data or more steps."
        )
    elif levels and all(abs(mean - [*levels.values()][-1]) < margin for mean in means):
        yield (
            "Every arm ends within the margin of where its last stage began, so the settings had "
            "little to act on. Use more steps or a higher learning rate."
        )


def _biases(comparison: Comparison) -> Iterator[str]:
    scores = comparison.scores
    if "val" in scores.splits and scores.val_has_chosen:
        yield (
            "These validation rows also chose each run's checkpoint, which flatters noisy arms, "
            "and makes an arm that only does harm tie with its start."
        )
    if names := [row.arm.name for row in comparison.rows if not row.is_comparable]:
        yield (
            f"The {scores.metric} of {' and '.join(names)} is defined differently from the "
            "baseline's, by other code, models or settings, so no difference is given."
        )
    is_unknown = not all(run.identity for run in comparison.runs)
    if is_unknown and scores.metric == "reward" and "reward." in " ".join(comparison.keys):
        yield "The arms' rewards are defined differently, so this ranks nothing."


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "2 runs"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
