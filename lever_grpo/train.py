"""train [overrides] [--multirun]: pretrain, then GRPO, evaluating before and after each."""

from pathlib import Path

from lever_grpo.commands.command_line import main
from lever_grpo.commands.job import Job
from lever_grpo.commands.launching import train
from lever_grpo.config.parse import parse

_SWEEPER = "hydra_plugins.lever_grpo_sweeper.SequentialSweeper"


def run(job: Job) -> float | None:
    """Train. A multirun's job returns its last validation score, for a sweeper to maximise."""
    folder = train(job)
    if not job.source.sweep_job:
        return None
    from lever_grpo.runs.checkpoint_metric import checkpoint_score

    config, metrics = parse(folder.settings()), [*folder.summary()["val"].values()][-1]
    is_last = config.checkpoint.metric == "last"
    return float(metrics["reward"] if is_last else checkpoint_score(config, metrics))


def compare(sweep: Path) -> None:
    """Compare the jobs of a multirun that has ended."""
    from lever_grpo.commands.comparing import compare_sweep

    compare_sweep(sweep)


if __name__ == "__main__":
    main(__doc__, "config", run, after_multirun=compare, sweeper=_SWEEPER)
