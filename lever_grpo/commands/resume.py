"""When a run is resumed, and what it may change then."""

import math

from lever_grpo.commands.job import Job
from lever_grpo.config.keys import INCIDENTAL, flatten, is_within
from lever_grpo.config.parse import parse, with_defaults
from lever_grpo.config.paths import file_stamps
from lever_grpo.config.schema import Config
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.settings_file import plain
from lever_grpo.runtime import cluster, console

_ENDS = ("grpo.max_steps", "grpo.epochs", "grpo.online_steps")
_FREE = (
    *INCIDENTAL,
    *("optimizer.micro_batch_size", "execution.gradient_checkpointing", "sampling.batch_size"),
    *("reward.timeout", "media.cache_gb"),
    *(
        f"{server}.{key}"
        for server in ("model", "judge")
        for key in ("api_key_env", "concurrency", "timeout", "retries")
    ),
    # Files may move. Their content is checked against the run's fingerprint.
    *(f"data.{key}" for key in ("train", "val", "test", "rollouts", "embeddings", "media_root")),
)


def training_config(job: Job) -> Config:
    if _was_requeued(job, folder := RunFolder(job.folder)):
        config = _resumed_config(job, folder)
        return config.model_copy(update={"resume": str(folder.path), "overwrite": False})
    earlier = job.values.get("resume")
    return _resumed_config(job, RunFolder(str(earlier))) if earlier else job.config()


def check_inputs(earlier: RunFolder, config: Config, fingerprint: str) -> None:
    """Other data is refused. Mending a reward function is a reason to resume, so that warns."""
    record, now = earlier.record(), file_stamps(plain(config))
    if record["data_fingerprint"] not in (None, fingerprint):
        raise UserError(f"Can't resume {earlier.path}: its data has changed since.")
    for name, stamp in record.get("files", {}).items():
        if name.endswith(".py") and now.get(name, stamp) != stamp:
            console.warn(
                f"{name} has changed, so later steps may not be what they would have been."
            )


def _was_requeued(job: Job, folder: RunFolder) -> bool:
    """It gets the same command line again, and has to go on from where it was."""
    may_be = job.launch and (job.place or cluster.was_requeued())
    return bool(may_be and folder.has_record() and folder.record().get("launch") == job.launch)


def _resumed_config(job: Job, earlier: RunFolder) -> Config:
    record = earlier.record()
    stored = with_defaults(record["config"]) | {"overwrite": False}
    before, config = parse(stored), job.config(stored)
    if "experiment" in job.typed and job.experiment != record["experiment"]:
        raise UserError(f"Can't resume {earlier.path}: it ran experiment={record['experiment']}.")
    old, new = flatten(plain(before)), flatten(plain(config))
    free = [*_FREE, *_ends_that_may_move(before, config, earlier)]
    for key in {**old, **new}:
        if old.get(key) != new.get(key) and not is_within(key, free):
            raise UserError(
                f"Can't resume {earlier.path} with {key}={new.get(key)}: it ran with "
                f"{old.get(key)}.{_reason(key, config)} To start anew from a finished run's "
                "weights, use init_from=."
            )
    if config.grpo.epochs != before.grpo.epochs and "grpo.max_steps" not in job.typed:
        _warn_if_capped(config, earlier)
    return config


def _reason(key: str, config: Config) -> str:
    if key not in _ENDS or config.lr.name == "constant":
        return ""
    return f" Under lr={config.lr.name}, the rates of the steps already made depend on it."


def _warn_if_capped(config: Config, earlier: RunFolder) -> None:
    made = sum(step["stage"] == "grpo" for step in earlier.logged_steps())
    if made and made == config.grpo.max_steps:
        console.warn(f"More epochs add no step, since the run has reached grpo.max_steps={made}.")


def _ends_that_may_move(before: Config, config: Config, earlier: RunFolder) -> list[str]:
    """GRPO's length may change wherever the steps already made stay as they would have been."""
    grpo = config.grpo
    if not earlier.checkpoint("grpo").exists():
        return [*_ENDS]
    if config.lr.name != "constant" or grpo.skipped:
        return []
    last = earlier.logged_steps()[-1]
    fits = {
        "grpo.max_steps": (grpo.max_steps or math.inf) >= last["stage_step"],
        "grpo.epochs": (grpo.epochs or math.inf) > last["epoch"] and not before.grpo.online_steps,
        "grpo.online_steps": grpo.online_steps > before.grpo.online_steps,
    }
    return [key for key in fits if fits[key]]
