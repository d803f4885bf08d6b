"""doctor [overrides]: check what `train` would run, and estimate its time and memory."""

from lever_grpo.commands.command_line import main
from lever_grpo.commands.job import Job
from lever_grpo.commands.resume import training_config
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder


def run(job: Job) -> None:
    """Check the job's training settings with a dry run, and print its findings and estimates."""
    config = training_config(job)
    if not config.doctor.enabled:
        raise UserError("doctor.enabled=false leaves this command nothing to do.")

    from lever_grpo.commands.checkup import check_up  # torch loads after the settings are checked

    check_up(config, RunFolder(job.folder))


if __name__ == "__main__":
    main(__doc__, "config", run)
