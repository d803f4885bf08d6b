"""Training as one job of a multirun, which does not repeat work that is already in its folder."""

import torch

from lever_grpo.commands.earlier_work import has_earlier_work
from lever_grpo.commands.training import Training
from lever_grpo.config.schema import Config
from lever_grpo.errors import Stopped
from lever_grpo.runs.folder import RunFolder, RunSource
from lever_grpo.runs.settings_file import config_to_dict
from lever_grpo.runtime import between_jobs, console, ranks


def run_job(config: Config, folder: RunFolder, source: RunSource, device: torch.device) -> None:
    """Train, resume or skip a job, as its folder requires."""
    if ranks.on_rank_zero(lambda: has_earlier_work(folder, config)):
        config = config.model_copy(update={"resume": str(folder.path)})
    in_place = config.resume == str(folder.path)
    if in_place and ranks.on_rank_zero(lambda: _is_done(folder, config)):
        console.say(f"It has {folder.summary()['status']} already. overwrite=true runs it again.")
    else:
        between_jobs.begin_job()
        Training(config, folder, source, device).run()
    summary = ranks.on_rank_zero(folder.summary)
    if summary["status"] == "stopped":
        raise Stopped(summary["findings"][-1]["code"])


def _is_done(folder: RunFolder, config: Config) -> bool:
    """Return whether the run has finished, or has stopped and would only stop again.

    A stop would recur, unless the doctor now has other settings or a server was down.
    """
    match folder.summary():
        case {"status": "stopped", "findings": [*_, fault]} if fault["code"] != "reward_failures":
            return bool(folder.settings()["doctor"] == config_to_dict(config)["doctor"])
        case summary:
            return summary.get("status") == "finished"
