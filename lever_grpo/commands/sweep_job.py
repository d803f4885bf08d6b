"""A training run as one job of a multirun, which need not do again what it has done."""

from typing import Any

from lever_grpo import console
from lever_grpo.commands.job import Job
from lever_grpo.commands.training import Training
from lever_grpo.config.schema import Config
from lever_grpo.errors import Stopped
from lever_grpo.runs.folder import RunFolder, plain
from lever_grpo.runs.sharing import deciding


def run_in_sweep(config: Config, folder: RunFolder, job: Job) -> float:
    """Gives its last validation score."""
    begun = not config.overwrite and _is_this_job(folder, config)
    summary = folder.summary() if begun else {}
    if summary.get("status") in ("finished", "stopped"):
        console.say(f"It has {summary['status']} already. overwrite=true runs it again.")
    else:
        config = config.model_copy(update={"resume": str(folder.path)}) if begun else config
        Training(config, folder, job.experiment, job.place).run()
        summary = folder.summary()
    if summary["status"] == "stopped":
        raise Stopped(summary["findings"][-1]["code"])
    last: dict[str, Any] = [*summary["val"].values()][-1]
    return float(last[config.checkpoint.metric])


def _is_this_job(folder: RunFolder, config: Config) -> bool:
    if not (folder.path / "config.yaml").is_file():
        return False
    own = plain(config)
    return (
        deciding(folder.settings()) == deciding(own)
        and folder.settings()["doctor"] == own["doctor"]
    )
