"""One training run, from its settings to its summary."""

import contextlib
from typing import Any

import torch

from lever_grpo import console, ranks
from lever_grpo.algorithm.advantages import ESTIMATORS
from lever_grpo.config.functions import bind
from lever_grpo.config.schema import Config
from lever_grpo.errors import UserError
from lever_grpo.policies.protocol import Policy
from lever_grpo.recipes import recipe_for
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.journal import Journal
from lever_grpo.runs.results import Results
from lever_grpo.stages.devices import launch
from lever_grpo.stages.grpo import GRPOModule
from lever_grpo.stages.pipeline import Pipeline
from lever_grpo.stages.plan import check_tasks
from lever_grpo.tasks.protocol import Task


class Training:
    def __init__(self, config: Config, folder: RunFolder, experiment: str | None) -> None:
        self.config = config
        self.folder = folder
        self.earlier = RunFolder(config.resume) if config.resume else None
        self.in_place = self.earlier is not None and self.earlier.path == folder.path
        self.experiment = self.earlier.record()["experiment"] if self.earlier else experiment
        self.results = Results()
        self.journal: Journal | None = None

    def run(self) -> None:
        device = launch(self.config.trainer)
        if not self.in_place:
            ranks.on_first(lambda: self.folder.check_free(self.config.overwrite))
        try:
            self._train(device)
        except BaseException as error:
            with contextlib.suppress(OSError):  # the first error is the one to show
                self._end("failed", error=str(error) or type(error).__name__)
            raise
        self._end("finished")
        if ranks.index() == 0:
            self.results.show()
            console.say(f"The run is in {self.folder.path}")

    def _train(self, device: torch.device) -> None:
        config, recipe = self.config, recipe_for(self.config)
        arguments = config.advantage.arguments("scale", "limit")
        estimator = bind("advantage", config.advantage.name, ESTIMATORS, arguments)
        policy, task = ranks.on_all(lambda: self._build(device))
        stages = [recipe.pretraining(config, policy, task)]
        stages += [] if config.grpo.skipped else [GRPOModule(policy, task, config, estimator)]
        # Only now, with all input read and checked, is anything in the folder replaced.
        run_id = ranks.on_first(lambda: self._claim(task.fingerprint))
        self.results = Results(task)
        self.journal = ranks.on_all(lambda: Journal(self.folder, config, run_id))
        pipeline = Pipeline(config, policy, task, self.folder, self.journal, self.results)
        pipeline.run([stage for stage in stages if stage is not None])

    def _build(self, device: torch.device) -> tuple[Policy[Any], Task[Any]]:
        policy, task = recipe_for(self.config).build(self.config, device)
        check_tasks(task.train, self.config.tasks, self.config.grpo.prompts_per_step)
        if self.earlier and self.earlier.record()["data_fingerprint"] != task.fingerprint:
            raise UserError(f"Can't resume {self.earlier.path}: its data has changed since.")
        return policy, task

    def _claim(self, fingerprint: str) -> str:
        if not self.in_place:
            self.folder.clear()
        run_id = self.folder.write_record(self.config, fingerprint, self.experiment)
        if self.earlier and not self.in_place:
            self.folder.copy_from(self.earlier)
        return run_id

    def _end(self, status: str, **more: str) -> None:
        summary = self.results.summary(status, self.config.seed) | more
        # A failure before the run began must not disown the results that are there.
        if ranks.index() == 0 and (self.journal or not self.folder.has_results()):
            self.folder.write_summary(summary)
        if self.journal:
            self.journal.close(summary)
