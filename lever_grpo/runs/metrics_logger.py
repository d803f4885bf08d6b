"""The logging of a run's metrics to metrics.jsonl, W&B and any other Lightning loggers."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pytorch_lightning.loggers import Logger

from lever_grpo.config.keys import flatten
from lever_grpo.config.schema import Config, Wandb
from lever_grpo.core.rollouts import Prediction
from lever_grpo.data.files import flush, write_jsonl
from lever_grpo.runs.folder import RunFolder, SweepJob
from lever_grpo.runs.settings_file import FORMAT_VERSION, config_to_dict
from lever_grpo.runs.tracking import Draw, Tracker
from lever_grpo.runtime import ranks


class MetricsLogger:
    """Writes metrics.jsonl, W&B and the other loggers. Only rank 0 logs.

    `step` counts optimiser steps across both stages, from 1.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        run_id: str,
        sweep_job: SweepJob | None,
        others: Sequence[Logger] = (),
    ) -> None:
        self.folder, self.others = folder, others
        for logger in others:
            logger.log_hyperparams(flatten(config_to_dict(config)))
        self.tracker: Tracker | None = None
        if ranks.rank() == 0 and isinstance(config.logger, Wandb):
            self.tracker = Tracker(
                config.logger, config_to_dict(config), folder.path, run_id, sweep_job
            )
            # A new run has lines already if it took its pretraining from another job.
            for line in [] if config.resume else folder.logged_steps():
                step, stage, _ = map(line.pop, ("step", "stage", "format_version"))
                self._track_step(stage, step, line)

    @property
    def loggers(self) -> list[Logger]:
        """All of the run's Lightning loggers."""
        return [*(self.tracker.loggers if self.tracker else ()), *self.others]

    def rewind(self, step: int) -> None:
        """Drop the lines after `step` from metrics.jsonl, since a resumed run makes them again."""
        kept = [line for line in self.folder.logged_steps() if line["step"] <= step]
        write_jsonl(self.folder.metrics, kept)

    def log_step(self, stage: str, step: int, metrics: Mapping[str, Any], every: int) -> None:
        """Write a step's metrics to the file, and to the loggers if it is a multiple of `every`.

        The file gets null for a value that is not finite.
        """
        line: dict[str, Any] = {"format_version": FORMAT_VERSION, "stage": stage, "step": step}
        for key, value in sorted(metrics.items()):
            line[key] = value if value is None or math.isfinite(value) else None
        with self.folder.metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")
        if step % every:
            return
        self._track_step(stage, step, metrics)
        self._log_to_others(metrics, step)

    def flush(self) -> None:
        """Force the logs onto the disk."""
        flush(self.folder.metrics)
        for logger in self.others:
            logger.save()

    def log_evaluation(
        self,
        name: str,
        step: int,
        metrics: Mapping[str, float],
        rows: Sequence[Prediction],
        draw: Draw | None = None,
    ) -> None:
        """Log an evaluation's metrics under `name`, and a table of its first `rows` to W&B."""
        named = {f"{name}/{key}": value for key, value in metrics.items()}
        self._log_to_others(named, step)
        if self.tracker:
            self.tracker.log(named, step, named)
            self.tracker.log_examples(f"{name}/samples", rows, step, draw)

    def close(self, summary: Mapping[str, Any]) -> None:
        """Send the run's summary to W&B, and end every logger's run."""
        if self.tracker:
            self.tracker.finish(summary)
        for logger in self.others:
            logger.finalize("success" if summary["status"] == "finished" else "failed")

    def _track_step(self, stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        """Send a step to W&B, where SFT's or RCE's loss must not share a chart with GRPO's."""
        if self.tracker:
            prefix = "" if stage == "grpo" else f"{stage}/"
            named = {prefix + name: value for name, value in metrics.items()}
            self.tracker.log({"stage": stage, **named}, step, "step")

    def _log_to_others(self, metrics: Mapping[str, Any], step: int) -> None:
        for logger in self.others if ranks.rank() == 0 else ():
            logger.log_metrics({name: x for name, x in metrics.items() if x is not None}, step)
