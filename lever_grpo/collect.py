"""collect [overrides] [output=FILE]: score selector groups with the reader, into a file."""

from pathlib import Path

from lever_grpo.commands.command_line import main
from lever_grpo.commands.job import Job
from lever_grpo.config.keys import is_within
from lever_grpo.config.markers import UsedByCollect, marked_keys
from lever_grpo.config.selector import SelectorConfig
from lever_grpo.data.files import check_output
from lever_grpo.errors import UserError
from lever_grpo.runtime import console


def run(job: Job) -> None:
    """Score groups of selections with the reader, and write them and the bank's embeddings."""
    config = job.config()
    if not isinstance(config, SelectorConfig) or config.data.rollouts:
        raise UserError(
            "collect makes a selector's groups from labelled text, not from data.rollouts."
        )
    used_keys = ["experiment", *marked_keys(UsedByCollect, SelectorConfig)]
    for key in job.overridden_keys:
        if not is_within(key, used_keys):  # only a warning, so that train's line can be reused
            console.warn(f"{key} has no effect on collect.")
    output = Path(job.arguments["output"] or job.folder / "rollouts.json").expanduser()
    embeddings = output.with_suffix(".safetensors")
    check_output(output, (".json",), config.overwrite)
    check_output(embeddings, (".safetensors",), config.overwrite)

    from lever_grpo.runtime import ranks  # torch loads only after the settings are checked
    from lever_grpo.selector.data.tensors import write_matrix
    from lever_grpo.selector.recipe import reader_task
    from lever_grpo.strategies.launch import launch

    device = launch(config.trainer)
    task = ranks.on_all(lambda: reader_task(config, device))
    if task.leaks:
        console.warn(f"Dropped {len(task.leaks)} training rows that are also held out.")
    groups = task.collect()
    ranks.on_rank_zero(lambda: task.write(groups, output))
    ranks.on_rank_zero(lambda: write_matrix(embeddings, task.bank.vectors))
    console.say(f"Wrote {len(groups)} groups. Train on them with data.rollouts={output}")


if __name__ == "__main__":
    main(__doc__, "collect", run)
