"""One training run, from its settings to its summary and its report."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from lever_grpo.commands.branch import parent_record
from lever_grpo.commands.components import build_components
from lever_grpo.commands.resume import check_inputs
from lever_grpo.config.schema import Config
from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.diagnostics.finding import Finding
from lever_grpo.diagnostics.no_gain import explain_no_gain
from lever_grpo.errors import Paused, Stopped, Unscorable, UserError
from lever_grpo.policies.memory_plan import advice_for
from lever_grpo.runs import checkpoints
from lever_grpo.runs.context import RunContext
from lever_grpo.runs.folder import RunFolder, RunSource
from lever_grpo.runs.kept_steps import find_step
from lever_grpo.runs.metrics_logger import MetricsLogger
from lever_grpo.runs.report.page import write_report
from lever_grpo.runs.results import Results
from lever_grpo.runs.sharing import reuse_pretraining
from lever_grpo.runtime import console, ranks, secrets
from lever_grpo.training.pipeline import Pipeline
from lever_grpo.training.user_callbacks import UserCallbacks


class Training:
    """One training run in its output folder, whether new or resumed."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        source: RunSource,
        device: torch.device,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self.config, self.folder, self.device = config, folder, device
        self.resumed = RunFolder(config.resume) if config.resume else None
        self.in_place = self.resumed is not None and self.resumed.path == folder.path
        # The run whose data and models this one has to have.
        self.earlier = self.resumed or (
            RunFolder(config.branch_from) if config.branch_from else None
        )
        experiment = self.earlier.record()["experiment"] if self.earlier else source.experiment
        self.parent, self.callbacks = parent_record(config), callbacks
        self.source = replace(source, experiment=experiment)
        self.results = Results()
        self.metrics_logger: MetricsLogger | None = None
        self.doctor: Doctor | None = None

    def run(self) -> None:
        """Train, and write the summary and the report whether the run finishes, stops or fails."""
        if not self.in_place:
            ranks.on_rank_zero(lambda: self.folder.check_free(self.config.overwrite))
        try:
            with self._explaining_out_of_memory():
                self._train()
        except Paused:
            ranks.on_all(lambda: self._write_summary("paused"))
            console.say(f"trainer.max_time is over. To go on: resume={self.folder.path}")
            return
        except Stopped as stop:
            ranks.on_all(lambda: self._write_summary("stopped"))
            console.say(f"The doctor stopped the run. Its report is {self.folder.report}")
            if isinstance(stop.__context__, Unscorable):
                console.say(f"To go on when rewards can be had: resume={self.folder.path}")
            else:
                console.say(f"To go on regardless: resume={self.folder.path} doctor.on_fault=warn")
            raise
        except BaseException as error:
            with contextlib.suppress(OSError, UserError):  # the first error is the one to show
                self._write_summary("failed", error=_describe_error(error))
            if self.metrics_logger and self.results.stages:
                console.say(f"To go on from what is saved: resume={self.folder.path}")
            raise
        no_gain = ranks.on_rank_zero(self._explain_no_gain)
        ranks.on_all(lambda: self._write_summary("finished", no_gain=[*map(asdict, no_gain)]))
        if ranks.rank() == 0:
            self.results.show()
            for reason in no_gain:
                where = f" on {reason.topic}" if reason.topic else ""
                what = f"no gain in {self.results.main_score}{where}"
                console.show(f"Why GRPO shows {what} ({reason.code}): {reason.message}")
            console.say(f"The run is in {self.folder.path}. Open report.html there.")

    def _explain_no_gain(self) -> list[Finding]:
        is_wanted = self.config.doctor.enabled and "grpo" in self.results.stages
        return explain_no_gain(self.results, self.folder.logged_steps()) if is_wanted else []

    @contextlib.contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        """Turn running out of GPU memory, where no smaller batch can help, into one message."""
        try:
            yield
        except torch.OutOfMemoryError:
            advice = advice_for(self.config)
            raise UserError(
                f"The GPU has no room for the model and its training. {advice}"
            ) from None

    def _train(self) -> None:
        """Build the run's components, prepare its folder, and run its stages."""
        config = self.config
        limit = config.trainer.max_time
        deadline = math.inf if limit is None else time.monotonic() + limit.total_seconds()
        user = ranks.on_all(lambda: UserCallbacks(config, self.folder.path, self.callbacks))
        context, stages, self.doctor = build_components(config, self.device)
        task = context.task
        ranks.on_all(lambda: task.identity)  # before a reward's own variables can change
        if earlier := self.earlier:
            ranks.on_rank_zero(lambda: check_inputs(earlier, config, task.fingerprint))
        with contextlib.closing(task), context.runner.running():
            # Only now, with all input read and checked, is anything in the folder replaced.
            run_id = ranks.on_rank_zero(lambda: self._prepare_folder(context))
            self.results = Results(task)
            self.metrics_logger = logger = ranks.on_all(
                lambda: MetricsLogger(
                    self.folder, config, run_id, self.source.sweep_job, user.loggers
                )
            )
            parts = context, self.doctor, self.folder, logger, self.results, user
            Pipeline(*parts, deadline).run(stages)

    def _prepare_folder(self, context: RunContext) -> str:
        """Ready the output folder, write the run's record there, and return the run's id.

        Earlier work is copied in from the run being resumed, a parent, or another job of the sweep.
        """
        task = context.task
        self.folder.remove_partial_files()
        is_stale = self.resumed and self.resumed.record().get("identity") != task.identity
        if not self.in_place:
            self.folder.clear()
        self.folder.forget_summary()
        if is_stale:  # before the record is written, which would vouch for them
            self.folder.forget_predictions("*")
        facts = {"identity": task.identity, "has_media": task.has_media, "parent": self.parent}
        facts["precision"] = context.policy.precision.name
        run_id = self.folder.write_record(self.config, self.source, task.fingerprint, **facts)
        if self.resumed and not self.in_place:
            self.folder.copy_from(self.resumed, with_predictions=not is_stale)
        if self.parent and not self.folder.checkpoint("parent").exists():
            # It is a copy, since the parent may drop or replace its own.
            _, checkpoint = find_step(RunFolder(self.parent["path"]), self.parent["step"])
            checkpoints.copy(checkpoint, self.folder.checkpoint("parent"))
        # With overwrite=true, the other jobs' results are about to be replaced as well.
        sweep_job, shares = self.source.sweep_job, not self.earlier and not self.config.overwrite
        if sweep_job and shares and (donor := reuse_pretraining(self.folder, sweep_job.sweep)):
            console.say(f"Reusing all that precedes GRPO from the job in {donor.path}.")
        return run_id

    def _write_summary(self, status: str, **extra_fields: Any) -> None:
        """Write the summary and the report with this status, and close the metrics logger."""
        summary = self.results.summary(status, self.config.seed) | extra_fields
        summary |= {"parent": self.parent} if self.parent else {}
        summary |= self.doctor.summary() if self.doctor else {}
        # A failure before the run began must not replace the summary of results already there.
        if ranks.rank() == 0 and (self.metrics_logger or not self.folder.has_results()):
            self.folder.write_summary(summary)
            write_report(self.folder, self.config, self.source.experiment, summary, self.results)
        if self.metrics_logger:
            self.metrics_logger.close(summary)


def _describe_error(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return "interrupted"
    return secrets.message_of(error) or type(error).__name__
