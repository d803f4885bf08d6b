"""The settings of one run of a command, as plain values."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from lever_grpo.config.keys import is_within
from lever_grpo.config.markers import FreeOnEvaluate, FreeOnPredict, PerMachine, marked_keys
from lever_grpo.config.parse import keys_with, parse, refuse_unused
from lever_grpo.config.schema import Config
from lever_grpo.errors import UserError
from lever_grpo.runs.export import Export
from lever_grpo.runs.folder import RunSource
from lever_grpo.runtime import cluster, console


@dataclass(frozen=True)
class Job:
    """One call of a command: the only one, or one of a multirun's."""

    values: dict[str, Any]  # the composed config, resolved
    overridden_keys: list[str]  # the keys and groups that the command line set
    arguments: dict[str, Any]  # the command's keys that are not settings, such as `run`
    folder: Path
    source: RunSource
    callbacks: Sequence[Any] = ()  # Lightning's, given to `fit` as objects

    @property
    def step(self) -> int | Literal["last"] | None:
        """The step that the command line names, of the run that it names."""
        step = self.values["step"]
        if step not in (None, "last") and (type(step) is not int or step < 1):
            raise UserError(f"step={step} is neither the number of a GRPO step nor last.")
        return cast(int | Literal["last"] | None, step)

    def required(self, key: str, example: str) -> str:
        """Return the command's argument `key`, or raise `UserError` that shows `key=example`."""
        if self.arguments.get(key) is None:
            raise UserError(f"This command needs {key}={example}.")
        return str(self.arguments[key])

    def export(self) -> AbstractContextManager[Export]:
        """Return a context that holds the export of `run`, or of its `step`."""
        if self.step is None:
            return nullcontext(Export(self.required("run", "DIR")))
        from lever_grpo.commands.exporting import exported  # torch is slow to load

        return exported(self.required("run", "DIR"), self.step)

    def config(self, stored: Mapping[str, Any] | None = None) -> Config:
        """Return the validated config: as composed, or `stored` with the overrides on top."""
        keys = self.overridden_keys
        config = parse(self.values if stored is None else _overlay(stored, self.values, keys))
        refuse_unused(config, keys)
        if self.source.sweep_job and (tasks := cluster.launched_tasks()) != config.trainer.ranks:
            raise UserError(
                f"trainer asks for {config.trainer.ranks} ranks, and this job of the --multirun "
                f"has {tasks}. hydra/launcher=slurm and hydra/launcher=local start one for each."
            )
        if not self.arguments:  # `train` and `doctor`; the other commands take no steps
            _warn_of_idle_ranks(config)
        return config

    def config_of_run(self, stored: Mapping[str, Any], command: str) -> Config:
        """Return a finished run's config for `evaluate` or `predict` on this machine.

        An override of a setting that `command` may not change is refused.
        """
        marker = FreeOnEvaluate if command == "evaluate" else FreeOnPredict
        allowed = marked_keys(marker, type(parse(stored)))
        for key in self.overridden_keys:
            if not is_within(key, allowed):
                raise UserError(f"{key} would have no effect on {command}.")
        machine_settings = {key: self.values[key] for key in keys_with(PerMachine)}
        return self.config({**stored, **machine_settings})


def _warn_of_idle_ranks(config: Config) -> None:
    """Warn of each stage whose steps have fewer prompts than there are ranks."""
    ranks, sizes = config.trainer.ranks, {}
    if (sft := getattr(config, "sft", None)) and sft.max_steps:
        sizes["sft"] = sft.prompts_per_step
    if not config.grpo.skipped and config.grpo.samples_online:
        sizes["grpo"] = config.grpo.prompts_per_step
    for stage, size in sizes.items():
        if size < ranks and cluster.is_first_rank(ranks):
            console.warn(
                f"{stage}.prompts_per_step={size} leaves {ranks - size} of the {ranks} ranks idle, "
                f"since a prompt is sampled on one rank. Set {stage}.prompts_per_step={ranks} "
                "or a multiple of it, or lower trainer.devices."
            )


def _overlay(base: Mapping[str, Any], top: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    """Return a copy of `base` in which the dotted `keys` have their values from `top`."""
    result = copy.deepcopy(dict(base))
    for key in keys:
        *sections, last = key.split(".")
        source, target = top, result
        for section in sections:
            source, target = source.get(section, {}), target.setdefault(section, {})
        if last in source:
            target[last] = source[last]
    return result
