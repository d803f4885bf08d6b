"""train [overrides] [--multirun]: pretrain, then GRPO, evaluating before and after each."""

from lever_grpo.commands.command_line import main
from lever_grpo.commands.job import Job
from lever_grpo.commands.resume import resumed_config
from lever_grpo.runs.folder import RunFolder


def run(job: Job) -> None:
    earlier = job.values.get("resume")
    config = resumed_config(job, RunFolder(str(earlier))) if earlier else job.config()

    from lever_grpo.commands.training import Training  # torch loads once the settings hold

    Training(config, RunFolder(job.folder), job.experiment).run()


if __name__ == "__main__":
    main("config", run)
