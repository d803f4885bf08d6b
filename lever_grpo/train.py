"""train [overrides] [--multirun]: pretrain, then GRPO, evaluating before and after each."""

from lever_grpo.commands.command_line import main
from lever_grpo.commands.job import Job
from lever_grpo.commands.resume import training_config
from lever_grpo.runs.folder import RunFolder


def run(job: Job) -> None:
    config = training_config(job)

    from lever_grpo.commands.training import Training  # torch loads once the settings hold

    Training(config, RunFolder(job.folder), job.experiment).run()


if __name__ == "__main__":
    main("config", run)
