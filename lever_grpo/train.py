"""train [overrides] [--multirun]: pretrain, then GRPO, evaluating before and after each."""

from pathlib import Path

from lever_grpo.commands.command_line import main
from lever_grpo.commands.job import Job
from lever_grpo.commands.resume import training_config
from lever_grpo.runs.folder import RunFolder


def run(job: Job) -> float | None:
    config, folder = training_config(job), RunFolder(job.folder)

    from lever_grpo.commands.sweep_job import run_in_sweep  # torch loads once the settings hold
    from lever_grpo.commands.training import Training

    if job.place:
        return run_in_sweep(config, folder, job)
    Training(config, folder, job.experiment).run()
    return None


def compare(sweep: Path) -> None:
    from lever_grpo.commands.comparing import end_sweep

    end_sweep(sweep)


if __name__ == "__main__":
    main("config", run, after_multirun=compare)
