"""The rules for resuming a run: when it happens, and which settings may change."""

import math
import re
from dataclasses import replace

from lever_grpo.commands.branch import branch_config
from lever_grpo.commands.job import Job
from lever_grpo.config.keys import flatten, is_within
from lever_grpo.config.markers import FreeOnResume, FunctionName
from lever_grpo.config.parse import keys_with, parse
from lever_grpo.config.paths import named_by
from lever_grpo.config.schema import Config
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.inputs import input_hashes
from lever_grpo.runs.migration.records import has_unchanged_files, migrated, stored_inputs
from lever_grpo.runs.model_record import content_hash, model_fingerprints, model_sources
from lever_grpo.runs.settings_file import config_to_dict
from lever_grpo.runtime import cluster, console

_LENGTH_KEYS = ("grpo.max_steps", "grpo.epochs", "grpo.online_steps")


def training_config(job: Job) -> Config:
    """Return the config to train with: the job's, or that of the run which it resumes."""
    if _was_requeued(job, folder := RunFolder(job.folder)):
        config = _resumed_config(job, folder)
        return config.model_copy(update={"resume": str(folder.path), "overwrite": False})
    if earlier := job.values.get("resume"):
        return _resumed_config(job, RunFolder(str(earlier)))
    if kept := re.fullmatch(r"(.*)/checkpoints/grpo-(\d+)\.pt", str(job.values.get("init_from"))):
        raise UserError(f"init_from takes a folder. Write init_from={kept[1]} step={kept[2]}.")
    if job.values.get("branch_from"):
        return branch_config(job)
    if job.step is None:
        return job.config()
    if not job.values.get("init_from"):
        raise UserError("step names a step of init_from or of branch_from, and neither is set.")
    from lever_grpo.commands.exporting import lasting_export  # torch is slow to load

    start = lasting_export(job.values["init_from"], job.step)
    return replace(job, values=job.values | {"init_from": str(start), "step": None}).config()


def check_inputs(earlier: RunFolder, config: Config, fingerprint: str) -> None:
    """Refuse to resume `earlier` on other data or models, and warn if its Python files changed.

    The latter only warns, because mending a reward function is a reason to resume.
    """
    record = earlier.record()
    if record["data_fingerprint"] not in (None, fingerprint) and not has_unchanged_files(record):
        raise UserError(f"Can't resume {earlier.path}: its data has changed since.")
    _check_models(earlier, config)
    values, stored = config_to_dict(config), stored_inputs(record)
    present = input_hashes(values)
    for key, names in named_by(FunctionName, values).items():
        for name, old, new in zip(names, stored.get(key, ()), present[key], strict=False):
            if old != new:
                _warn_of_change(name)


def _check_models(earlier: RunFolder, config: Config) -> None:
    """Refuse other weights or another template file, and warn of a change in the files beside them.

    What is not on disk, such as a reader that has yet to be downloaded, is known by its name alone.
    """
    sources, fingerprints = model_sources(config), model_fingerprints(config)
    old, new = flatten(earlier.settings()), flatten(config_to_dict(config))
    for key, stored in earlier.record().get("models", {}).items():
        present = fingerprints.get(key, {})
        contents = content_hash(stored), content_hash(present)
        if contents[0] != contents[1] if all(contents) else old.get(key) != new.get(key):
            raise UserError(
                f"Can't resume {earlier.path}: {sources.get(key, 'null')} does not hold what {key} "
                f"held when it ran. Set {key} to a copy of that, which may lie anywhere."
            )
        for file in sorted(stored.keys() & present.keys()):
            if stored[file] != present[file]:
                _warn_of_change(f"{file} of {sources[key]}")


def _warn_of_change(name: str) -> None:
    console.warn(f"{name} has changed, so later steps may not be what they would have been.")


def _was_requeued(job: Job, folder: RunFolder) -> bool:
    """Return whether `folder` holds this same job's run from before the scheduler requeued it.

    A requeued job gets the same command line again, and has to continue from where it was.
    """
    if not (job.source.launch_id and (job.source.sweep_job or cluster.was_requeued())):
        return False
    return folder.has_record() and folder.record().get("launch") == job.source.launch_id


def _resumed_config(job: Job, earlier: RunFolder) -> Config:
    """Return `earlier`'s config with the job's overrides, refusing any that a resume forbids."""
    record = earlier.record()
    stored = migrated(record["config"]) | {"overwrite": False}
    original, config = parse(stored), job.config(stored)
    if "experiment" in job.overridden_keys and job.source.experiment != record["experiment"]:
        raise UserError(f"Can't resume {earlier.path}: it ran experiment={record['experiment']}.")
    old, new = flatten(config_to_dict(original)), flatten(config_to_dict(config))
    free = [*keys_with(FreeOnResume), *_free_length_keys(original, config, earlier)]
    # `check_inputs` compares these by their content, once they are loaded.
    free += [key for key, hashes in record.get("models", {}).items() if content_hash(hashes)]
    for key in {**old, **new}:
        if old.get(key) != new.get(key) and not is_within(key, free):
            raise UserError(
                f"Can't resume {earlier.path} with {key}={new.get(key)}: it ran with "
                f"{old.get(key)}. To go on under other settings, use branch_from=. To start anew "
                "from a run's export, use init_from=."
            )
    if config.grpo.epochs != original.grpo.epochs and "grpo.max_steps" not in job.overridden_keys:
        _warn_if_capped(config, earlier)
    return config


def _warn_if_capped(config: Config, earlier: RunFolder) -> None:
    """Warn that more epochs add nothing, if the run has already made `grpo.max_steps` steps."""
    steps = sum(step["stage"] == "grpo" for step in earlier.logged_steps())
    if steps and steps == config.grpo.max_steps:
        console.warn(f"More epochs add no step, since the run has reached grpo.max_steps={steps}.")


def _free_length_keys(original: Config, config: Config, earlier: RunFolder) -> list[str]:
    """Return the keys of GRPO's length whose new values still hold the steps already made."""
    grpo, old = config.grpo, original.grpo
    if not earlier.checkpoint("grpo").exists():
        return [*_LENGTH_KEYS]
    if grpo.skipped:
        return []
    last = earlier.logged_steps()[-1]
    fits = {
        "grpo.max_steps": (grpo.max_steps or math.inf) >= last["stage_step"],
        "grpo.epochs": (grpo.epochs or math.inf) > last["epoch"] and not old.online_steps,
        "grpo.online_steps": grpo.online_steps > old.online_steps,
    }
    return [key for key in fits if fits[key]]
