"""Starting a training job: its folder is locked, its ranks start, and it trains."""

from contextlib import nullcontext, suppress

from lever_grpo.commands.job import Job
from lever_grpo.commands.resume import training_config
from lever_grpo.config.schema import Config
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runtime.cluster import is_first_rank
from lever_grpo.runtime.garbage_collection import without_garbage_collection


def train(job: Job) -> RunFolder:
    """Lock the job's folder and train. Return the run's folder, which is that of rank 0."""
    folder = RunFolder(job.folder)
    config = training_config(job)
    is_first = is_first_rank(config.trainer.ranks)
    with folder.locked() if is_first else nullcontext():
        is_new = not (config.resume or config.branch_from or job.source.sweep_job)
        if is_first and is_new and not folder.has_results():
            folder.check_free(overwrite=False)
            # From here on the run can be resumed, whenever it is killed.
            folder.write_record(config, job.source)

        return _launch_and_train(config, folder, job)


def _launch_and_train(config: Config, local_folder: RunFolder, job: Job) -> RunFolder:
    """Start the ranks, and train in the folder of rank 0."""
    with without_garbage_collection():  # torch loads only after the settings are checked
        from lever_grpo.commands.sweep_job import run_job
        from lever_grpo.commands.training import Training
        from lever_grpo.runtime import ranks
        from lever_grpo.strategies.launch import launch

    device = launch(config.trainer)
    # Ranks that were started separately have each named a folder after their own start time.
    config, folder = ranks.on_rank_zero(lambda: (config, local_folder))
    if local_folder.path != folder.path:
        with suppress(OSError):
            local_folder.path.rmdir()
    if job.source.sweep_job:
        run_job(config, folder, job.source, device)
    else:
        Training(config, folder, job.source, device, job.callbacks).run()
    return folder
