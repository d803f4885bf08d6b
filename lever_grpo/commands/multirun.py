"""The names, folders and arms of a multirun's jobs."""

import re
import sys
import uuid
from collections.abc import Iterable
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from lever_grpo.commands.job import Job
from lever_grpo.config.keys import is_within
from lever_grpo.config.markers import SameSweep
from lever_grpo.config.parse import keys_with
from lever_grpo.config.paths import with_absolute_paths
from lever_grpo.core.seeds import digest
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder, RunSource, SweepJob
from lever_grpo.runs.migration.records import earlier_defaults
from lever_grpo.runtime import cluster, secrets

_COMMAND_KEYS = ("run", "input", "output", "merge", "dtype")
_MAX_NAME_LENGTH = 120
AS_STORED = "as_stored"  # the experiment that stands for an earlier run's settings


def key_of(override: str) -> str:
    """Return the key or group that an override sets: `+grpo.lr=1` gives `grpo.lr`."""
    return re.split("[=@]", override.lstrip("+~"))[0]


@dataclass(frozen=True)
class JobNamer:
    """Names a multirun's jobs and folders after its command line.

    It is pickled to the launcher's other processes, which do not have that command line.
    """

    fixed_keys: frozenset[str]  # the keys that are the same for every job
    hash: str  # of the overrides that make this sweep differ from another
    launch_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    @classmethod
    def from_argv(cls) -> "JobNamer":
        """Return the namer for the overrides in `sys.argv`."""
        overrides = [arg for arg in sys.argv[1:] if "=" in arg and not arg.startswith("-")]
        pairs = zip(overrides, OverridesParser.create().parse_overrides(overrides), strict=True)
        fixed = frozenset(key_of(text) for text, parsed in pairs if not parsed.is_sweep_override())
        ignored = [*keys_with(SameSweep), "hydra"]
        hashed = [text for text in overrides if not is_within(key_of(text).split("/")[0], ignored)]
        return cls(fixed - {"seed"}, digest(sorted(hashed))[:8])

    def register(self) -> None:
        """Register the OmegaConf resolvers that conf/folders/named.yaml uses."""
        OmegaConf.register_new_resolver("lever_grpo.command_key", lambda: self.hash, replace=True)
        OmegaConf.register_new_resolver("lever_grpo.job_name", self.folder, replace=True)

    def name(self, overrides: Iterable[str]) -> str:
        """Return a job's name: those of its overrides that set it apart from the other jobs."""
        varying = [text for text in overrides if key_of(text) not in self.fixed_keys]
        return ",".join(re.sub(r"^sweep\.arm=|['\"\\]", "", text) for text in varying)

    def folder(self, overrides: Iterable[str]) -> str:
        """Return a job's name made safe for a folder, with a hash if it had to be changed."""
        name = self.name(overrides) or "job"
        safe = re.sub(r"[^\w.,=+-]", "_", name)[:_MAX_NAME_LENGTH]
        return name if safe == name else f"{safe}-{digest(name)[:6]}"


def resolved(composed: DictConfig) -> dict[str, Any]:
    """Return a composed config as plain values. What it gives a logger or a callback is secret."""
    written: Any = OmegaConf.to_container(composed)
    secrets.declare(*secrets.variables_in([written["loggers"], written["callbacks"]]))
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return dict(values)


def make_job(composed: DictConfig, namer: JobNamer) -> Job:
    """Return the job that Hydra is running, from its composed config and `HydraConfig`.

    Its paths are relative to where the command was given, also under `hydra.job.chdir`.
    """
    with chdir(HydraConfig.get().runtime.cwd):
        return _make_job(composed, namer)


def _make_job(composed: DictConfig, namer: JobNamer) -> Job:
    context, (composed, overrides) = HydraConfig.get(), _apply_arm(composed)
    values = resolved(composed)
    command_keys = _COMMAND_KEYS if context.job.config_name != "config" else ()
    arguments = {key: values.pop(key) for key in command_keys if key in values}
    for key in filter(arguments.get, ("run", "output")):
        arguments[key] = str(Path(str(arguments[key])).expanduser().absolute())
    experiment = context.runtime.choices.get("experiment")
    implied = [*arguments, *(["experiment"] if experiment == AS_STORED else [])]
    source = RunSource(experiment, None, cluster.slurm_job_id())
    if context.mode == RunMode.MULTIRUN:
        name = namer.name(context.overrides.task)
        sweep_job = SweepJob(Path(context.sweep.dir).absolute(), name, context.job.num)
        source = RunSource(experiment, sweep_job, namer.launch_id)
        if not values["overwrite"]:
            _keep_earlier_defaults(values, sweep_job.sweep, list(map(key_of, overrides)))
    return Job(
        values=with_absolute_paths(values),
        overridden_keys=[key for key in map(key_of, overrides) if key not in implied],
        arguments=arguments,
        folder=Path(context.runtime.output_dir),
        source=source,
    )


def _keep_earlier_defaults(values: dict[str, Any], sweep: Path, overridden: list[str]) -> None:
    """Give a job the defaults of its sweep's first jobs, if an earlier release ran those."""
    for path in sorted(sweep.glob("*/config.yaml"))[:1]:
        stored = RunFolder(path.parent).record()["config"]
        for key, value in earlier_defaults(stored).items():
            section, _, name = key.rpartition(".")
            settings = values.get(section) if section else values
            if key not in overridden and settings and stored["task"] == values["task"]:
                settings[name] = value


def _apply_arm(composed: DictConfig) -> tuple[DictConfig, list[str]]:
    """Return the job's config and overrides, with those of its `sweep.arm` added.

    The command line may change only what all arms share.
    """
    context, sweep = HydraConfig.get(), composed.sweep
    overrides = list(context.overrides.task)
    if sweep.arm is None or context.runtime.choices.get("experiment") == AS_STORED:
        return composed, overrides
    if sweep.arm not in sweep.arms:
        raise UserError(f"sweep.arm={sweep.arm} is not one of: {', '.join(sweep.arms)}.")
    lines = {name: _by_key(line.split()) for name, line in sweep.arms.items()}
    for key in map(key_of, overrides):
        if len({line.get(key) for line in lines.values()}) > 1:
            raise UserError(
                f"{key} is what some arms of sweep={sweep.name} differ in. Leave it out, or run "
                "some of the arms with sweep.arm=NAME,NAME."
            )
    merged = list((lines[sweep.arm] | _by_key(overrides)).values())
    return hydra.compose(context.job.config_name, merged), merged


def _by_key(overrides: Iterable[str]) -> dict[str, str]:
    """Return the last override of each key."""
    return {key_of(override): override for override in overrides}


class SweepDirCallback(Callback):
    """Records the folder of a multirun, and puts the command's sweeper in the basic one's place.

    Hydra tells the launching process of the folder in no other way. A sweeper chosen in the config
    would apply to every command, and would override the one that a sweep's file names.
    """

    folder: ClassVar[Path | None] = None
    sweeper: ClassVar[str | None] = None
    is_refused: ClassVar[bool] = False  # whether the sweeper has ended without starting a job

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        SweepDirCallback.folder = Path(config.hydra.sweep.dir).absolute()
        if self.sweeper and config.hydra.sweeper._target_.endswith(".BasicSweeper"):
            with read_write(config.hydra.sweeper):
                config.hydra.sweeper._target_ = self.sweeper
