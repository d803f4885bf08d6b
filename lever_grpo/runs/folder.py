"""The run folder: its files, and the rule that results are replaced only when the user asks."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

from lever_grpo.config.schema import Config
from lever_grpo.core.rollouts import SET, Prediction
from lever_grpo.data import files
from lever_grpo.data.tables.json_files import parse_json
from lever_grpo.data.tables.text_files import read_utf8
from lever_grpo.errors import UserError
from lever_grpo.runs.inputs import input_hashes
from lever_grpo.runs.migration.records import migrated
from lever_grpo.runs.model_record import model_fingerprints
from lever_grpo.runs.settings_file import (
    FORMAT_VERSION,
    config_to_dict,
    read_settings,
    write_settings,
)

_RESULTS = ("metrics.jsonl", "completions.jsonl", "predictions", "checkpoints", "export")
_CONTENTS = (*_RESULTS, "progress.json", "report.html", "summary.json", "config.yaml")


@dataclass(frozen=True)
class SweepJob:
    """One job of a multirun: the multirun's folder, and the job's name and number in it."""

    sweep: Path
    name: str
    number: int

    @property
    def arm(self) -> str:
        """The job's name without its seed."""
        return ",".join(part for part in self.name.split(",") if not part.startswith("seed="))


@dataclass(frozen=True)
class RunSource:
    """How a run was started: its experiment, its job in a multirun if any, and its launch."""

    experiment: str | None
    sweep_job: SweepJob | None
    launch_id: str | None  # of the multirun or SLURM job; a requeued job has the same one


class RunFolder:
    """Reads and writes the files of one run. Its record is the file config.yaml."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.metrics = self.path / "metrics.jsonl"
        self.completions = self.path / "completions.jsonl"
        self.export = self.path / "export"
        self.progress = self.path / "progress.json"
        self.report = self.path / "report.html"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against a second run within the block, if the file system has locks."""
        with contextlib.ExitStack() as stack:
            try:
                import fcntl

                stack.callback(os.close, handle := os.open(self.path, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another process is still working in {self.path}.") from None
            except (ImportError, OSError):
                pass
            yield

    def is_in_use(self) -> bool:
        """Return whether a process holds the folder's lock."""
        try:
            with self.locked():
                return False
        except UserError:
            return True

    def is_ours(self) -> bool:
        """Return whether the folder has a record or a summary that a run or an evaluation wrote."""
        return any(_has_format_version(self.path / x) for x in ("config.yaml", "summary.json"))

    def has_record(self) -> bool:
        """Return whether the folder has a config.yaml."""
        return (self.path / "config.yaml").is_file()

    def has_results(self) -> bool:
        """Return whether the folder has metrics, predictions, checkpoints or an export."""
        paths = (self.path / name for name in _RESULTS)
        return any(path.is_file() or any(path.glob("[!.]*")) for path in paths)

    def check_free(self, overwrite: bool) -> None:
        """Raise `UserError` if a new run here would replace files that it may not.

        An earlier run's results need `overwrite`. Files that no run wrote are never replaced.
        """
        paths = [self.path / name for name in _CONTENTS if (self.path / name).exists()]
        records = [path for path in paths if path.name in ("config.yaml", "summary.json")]
        if paths and not (records and all(map(_has_format_version, records))):
            raise UserError(f"{paths[-1]} is not a run's to replace. Choose another hydra.run.dir.")
        if self.has_results() and not overwrite:
            raise UserError(
                f"{self.path} holds an earlier run's results. Choose another hydra.run.dir, "
                f"continue it with resume={self.path}, or replace it with overwrite=true."
            )

    def clear(self) -> None:
        """Delete the run's files, and leave any others.

        The record goes last, so that what a kill leaves behind is still recognised as a run.
        """
        for name in _CONTENTS:
            files.remove(self.path / name)

    def remove_partial_files(self) -> None:
        """Delete the temporary files that interrupted writes have left."""
        for name in ("", "checkpoints", "predictions", "predictions/steps"):
            files.remove_partial_files(self.path / name)

    def copy_from(self, other: "RunFolder", with_predictions: bool) -> None:
        """Copy another run's results here without its record, so that this run has its own id."""
        for name in _RESULTS:
            source = other.path / name
            if source.exists() and (with_predictions or name != "predictions"):
                with files.atomic_write(self.path / name) as tmp:
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp)

    def write_record(
        self, config: Config, source: RunSource, fingerprint: str | None = None, **facts: Any
    ) -> str:
        """Write config.yaml with any further facts. Return the run's id, which a resume keeps."""
        previous = self.record() if config.resume and self.has_record() else {}
        run_id: str = previous.get("id") or uuid.uuid4().hex[:12]
        record = {
            "id": run_id,
            "experiment": source.experiment,
            "date": start_date(config).isoformat(),
            "data_fingerprint": fingerprint,  # None until the data has been read
            "models": model_fingerprints(config) if fingerprint else {},  # and they are loaded
            "job": source.sweep_job.number if source.sweep_job else previous.get("job"),
            "launch": source.launch_id,
            "inputs": input_hashes(config_to_dict(config)),
            **facts,
            "config": config_to_dict(config),
        }
        write_settings(self.path / "config.yaml", record)
        return run_id

    def record(self) -> dict[str, Any]:
        """Return the content of config.yaml, or raise `UserError` if there is none."""
        if not self.has_record():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml.")
        return read_settings(self.path / "config.yaml")

    def settings(self) -> dict[str, Any]:
        """Return the run's stored config, with today's defaults for the keys added since."""
        return migrated(self.record()["config"])

    def logged_steps(self) -> list[dict[str, Any]]:
        """Return the lines of metrics.jsonl, without a last one that a crash has cut short."""
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [parse_json(line, self.metrics) for line in text.split("\n")[:-1]]

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Write summary.json, with its format version."""
        files.write_json(self.path / "summary.json", {"format_version": FORMAT_VERSION, **summary})

    def summary(self) -> dict[str, Any]:
        """Return the content of summary.json, or an empty dict if the run has not ended."""
        path = self.path / "summary.json"
        summary: dict[str, Any] = parse_json(read_utf8(path), path) if path.exists() else {}
        if summary:
            files.check_version(summary, FORMAT_VERSION, path)
        return summary

    def write_predictions(self, name: str, split: str, predictions: Sequence[Prediction]) -> None:
        """Write the predictions that the stage or baseline `name` made on a split."""
        rows = ({"format_version": FORMAT_VERSION, **asdict(row)} for row in predictions)
        files.write_jsonl(self.path / "predictions" / f"{name}.{split}.jsonl", rows)

    def read_predictions(self, name: str, split: str) -> list[Prediction]:
        """Return the predictions of the stage or baseline `name` on a split, if there are any."""
        path = self.path / "predictions" / f"{name}.{split}.jsonl"
        rows = files.read_jsonl(path) if path.exists() else []
        if rows:
            files.check_version(rows[0], FORMAT_VERSION, path)
        for row in rows:
            row.pop("format_version", None)
        return [Prediction(**row) for row in rows]

    def write_validation(self, step: int, predictions: Sequence[Prediction]) -> None:
        """Write each example's scores at a GRPO step, by which runs are compared at equal cost."""
        scores = [replace(row, actions=[], details=_set_of(row)) for row in predictions]
        self.write_predictions(validation_name(step), "val", scores)

    def write_progress(self, stage: str, steps: int) -> None:
        """Note the stage that is beginning, and how many steps it is to have."""
        content = {"format_version": FORMAT_VERSION, "stage": stage, "steps": steps}
        files.write_json(self.progress, content)

    def forget_predictions(self, name: str) -> None:
        """Delete the predictions of the stage or baseline `name`, on every split."""
        for path in self.path.glob(f"predictions/**/{name}.*.jsonl"):
            path.unlink()

    def forget_summary(self) -> None:
        """Delete the summary and the report, which no longer hold once the run goes on."""
        for name in ("summary.json", "report.html"):
            files.remove(self.path / name)

    def checkpoint(self, stage: str) -> Path:
        """Return the path of a stage's checkpoint, which may not exist yet."""
        return self.path / "checkpoints" / f"{stage}.pt"


def validation_name(step: int) -> str:
    """Return the name under which `read_predictions` finds a GRPO step's validation scores."""
    return f"steps/{step}"


def _set_of(prediction: Prediction) -> dict[str, Any]:
    return {SET: prediction.details[SET]} if SET in prediction.details else {}


def start_date(config: Config) -> date:
    """Return the day on which a run first started, which its chat template takes for today."""
    stored = RunFolder(config.resume).record().get("date") if config.resume else None
    return date.fromisoformat(str(stored)) if stored else _today()


@cache
def _today() -> date:
    """Return the date, read once, so that a run's prompts and its record agree at midnight."""
    return date.today()


def _has_format_version(path: Path) -> bool:
    """Return whether the file starts with a format version, as those that a run writes do."""
    return path.is_file() and b"format_version" in path.read_bytes()[:40]
