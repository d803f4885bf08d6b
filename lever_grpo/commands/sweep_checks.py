"""The checks of a sweep's arms before any compute: that they differ, and can be compared."""

from collections import defaultdict
from collections.abc import Sequence

from lever_grpo.commands.sweep_plan import PlannedJob
from lever_grpo.config.keys import is_within
from lever_grpo.errors import UserError
from lever_grpo.runs.settings_file import config_to_dict
from lever_grpo.runtime import console
from lever_grpo.sweeps.comparison.names import Settings, arm_names, arm_settings, differing_keys
from lever_grpo.sweeps.comparison.tuning import tuned_keys, without
from lever_grpo.sweeps.equivalence import effective_settings, inert_settings

_ROW_KEYS = tuple(
    f"data.{key}" for key in ("seed", "max_test", "max_split_test", "sample", "scenes")
)


def without_identical(jobs: Sequence[PlannedJob]) -> tuple[list[PlannedJob], list[str]]:
    """Keep the first of the jobs that would compute the same, and say which those are and why."""
    alike: dict[str, list[tuple[str, PlannedJob]]] = defaultdict(list)
    for name, job in zip(arm_names(_settings(jobs)), jobs, strict=True):
        alike[repr(sorted(effective_settings(job.config).items()))].append((name, job))
    sentences = []
    for members in alike.values():
        (first, *others), group = dict(members), [job for _, job in members]
        if others:
            keys = differing_keys(_settings(group))
            inert = (item for job in group for item in inert_settings(job.config).items())
            reasons = [why for section, why in inert if any(is_within(x, [section]) for x in keys)]
            reason = reasons[-1] if reasons else "they have the same settings"
            names = " and ".join(others)
            sentences.append(f"{names} can't differ from {first}, so only that runs: {reason}.")
    return [members[0][1] for members in alike.values()], list(dict.fromkeys(sentences))


def check_comparable(jobs: Sequence[PlannedJob]) -> None:
    """Refuse a sweep whose comparison would fail for a reason that is known already."""
    config, settings = jobs[0].config, _settings(jobs)
    sweep = config.sweep
    tuned = tuned_keys(sweep.tune, settings)
    names = list(dict.fromkeys(arm_names([without(each, tuned) for each in settings])))
    if tuned and sweep.split == "val":
        raise UserError("sweep.tune chooses by the validation rows, so sweep.split can't be val.")
    if sweep.baseline is not None and sweep.baseline not in names:
        raise UserError(f"sweep.baseline={sweep.baseline} is not one of: {'; '.join(names)}.")
    if "@" in (sweep.metric or "") and not all(job.config.eval.samples for job in jobs):
        raise UserError(f"sweep.metric={sweep.metric} needs eval.samples in every arm.")
    if (sweep.max_seeds or len(jobs)) < (seeds := len({job.config.seed for job in jobs})):
        raise UserError(f"sweep.max_seeds={sweep.max_seeds} is below the {seeds} seeds given.")
    if keys := [key for key in differing_keys(settings) if key in _ROW_KEYS]:
        fault = f"The arms differ in {keys[0]}, so they won't have the same rows to be compared on."
        if sweep.max_seeds:
            raise UserError(f"{fault} Give it one value, or leave out sweep.max_seeds.")
        console.warn(fault)


def _settings(jobs: Sequence[PlannedJob]) -> list[Settings]:
    return [arm_settings(config_to_dict(job.config)) for job in jobs]
