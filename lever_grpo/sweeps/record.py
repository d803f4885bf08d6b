"""The file sweep.json, in which a multirun's folder says how its runs are to be compared."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from lever_grpo.config.schema import Sweep
from lever_grpo.data import files
from lever_grpo.data.tables.json_files import parse_json
from lever_grpo.data.tables.text_files import read_utf8
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.settings_file import FORMAT_VERSION


@dataclass(frozen=True)
class SweepRecord:
    """A sweep's latest settings, which its earlier jobs lack, and the jobs that it has planned."""

    folder: Path
    settings: Sweep
    identical_arms: list[str] = field(default_factory=list)  # a sentence for each set of them
    jobs: dict[str, tuple[str, int]] = field(default_factory=dict)  # the arm and seed, by folder

    @classmethod
    def of(cls, run: RunFolder, own: dict[str, Any]) -> Self:
        """Return the record of the sweep that holds a run, or else of the run's `own` settings."""
        for folder in run.path.parents:
            if (path := folder / "sweep.json").is_file() and (folder / "multirun.yaml").is_file():
                stored = parse_json(read_utf8(path), path)
                files.check_version(stored, FORMAT_VERSION, path)
                settings = Sweep(**own | stored["settings"])
                return cls(folder, settings, stored["identical_arms"], stored.get("jobs", {}))
        return cls(run.path, Sweep(**own))

    def missing(self) -> dict[str, list[int]]:
        """Return the seeds of each arm whose jobs have not begun to train."""
        seeds: dict[str, list[int]] = {}
        for name, (arm, seed) in self.jobs.items():
            if not RunFolder(self.folder / name).has_results():
                seeds.setdefault(arm, []).append(seed)
        return seeds

    def write(self) -> None:
        """Write the record into the multirun's folder."""
        content = {
            "format_version": FORMAT_VERSION,
            "settings": self.settings.model_dump(),
            "identical_arms": self.identical_arms,
            "jobs": self.jobs,
        }
        files.write_json(self.folder / "sweep.json", content)
