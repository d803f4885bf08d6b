"""One training run, from its settings to its summary and its report."""

import contextlib

import torch

from lever_grpo import console, ranks
from lever_grpo.commands.assembly import assemble
from lever_grpo.config.schema import Config
from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.errors import Stopped, UserError
from lever_grpo.runs.folder import Place, RunFolder
from lever_grpo.runs.journal import Journal
from lever_grpo.runs.report.page import write_report
from lever_grpo.runs.results import Results
from lever_grpo.runs.sharing import share_beginning
from lever_grpo.stages.devices import launch
from lever_grpo.stages.pipeline import Pipeline


class Training:
    def __init__(
        self, config: Config, folder: RunFolder, experiment: str | None, place: Place | None = None
    ) -> None:
        self.place = place
        self.config = config
        self.folder = folder
        self.earlier = RunFolder(config.resume) if config.resume else None
        self.in_place = self.earlier is not None and self.earlier.path == folder.path
        self.experiment = self.earlier.record()["experiment"] if self.earlier else experiment
        self.results = Results()
        self.journal: Journal | None = None
        self.doctor: Doctor | None = None

    def run(self) -> None:
        device = launch(self.config.trainer)
        if not self.in_place:
            ranks.on_first(lambda: self.folder.check_free(self.config.overwrite))
        try:
            self._train(device)
        except Stopped:
            ranks.on_all(lambda: self._end("stopped"))
            console.say(
                f"The doctor stopped the run. Its report is {self.folder.report}\n"
                f"To go on regardless: resume={self.folder.path} doctor.on_fault=warn"
            )
            raise
        except BaseException as error:
            with contextlib.suppress(OSError):  # the first error is the one to show
                self._end("failed", error=str(error) or type(error).__name__)
            raise
        self._end("finished")
        if ranks.index() == 0:
            self.results.show()
            console.say(f"The run is in {self.folder.path}. Open report.html there.")

    def _train(self, device: torch.device) -> None:
        config, parts = self.config, assemble(self.config, device)
        task, self.doctor = parts.task, parts.doctor
        if self.earlier and self.earlier.record()["data_fingerprint"] != task.fingerprint:
            raise UserError(f"Can't resume {self.earlier.path}: its data has changed since.")
        # Only now, with all input read and checked, is anything in the folder replaced.
        run_id = ranks.on_first(lambda: self._claim(task.fingerprint))
        self.results = Results(task)
        self.journal = ranks.on_all(lambda: Journal(self.folder, config, run_id, self.place))
        Pipeline(
            config, parts.policy, task, self.doctor, self.folder, self.journal, self.results
        ).run(parts.stages)

    def _claim(self, fingerprint: str) -> str:
        if not self.in_place:
            self.folder.clear()
        run_id = self.folder.write_record(self.config, fingerprint, self.experiment, self.place)
        if self.earlier and not self.in_place:
            self.folder.copy_from(self.earlier)
        # With overwrite=true, the other jobs' results are about to be replaced as well.
        shares = self.place and not self.earlier and not self.config.overwrite
        if self.place and shares and (donor := share_beginning(self.folder, self.place.sweep)):
            console.say(f"Taking all that precedes GRPO from {donor.path.name}.")
        return run_id

    def _end(self, status: str, **more: str) -> None:
        summary = self.results.summary(status, self.config.seed) | more
        summary |= self.doctor.summary() if self.doctor else {}
        # A failure before the run began must not disown the results that are there.
        if ranks.index() == 0 and (self.journal or not self.folder.has_results()):
            self.folder.write_summary(summary)
            write_report(self.folder, self.config, self.experiment, summary, self.results)
        if self.journal:
            self.journal.close(summary)
