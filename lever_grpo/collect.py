"""collect [overrides] [output=FILE]: score selector groups with the reader, into a file."""

from pathlib import Path

from lever_grpo import console
from lever_grpo.commands.job import Job, main
from lever_grpo.config.selector import SelectorConfig
from lever_grpo.data.files import check_output
from lever_grpo.errors import UserError


def run(job: Job) -> None:
    config = job.config()
    if not isinstance(config, SelectorConfig) or config.data.rollouts:
        raise UserError(
            "collect makes a selector's groups from labelled text, not from data.rollouts."
        )
    output = Path(job.arguments["output"] or job.folder / "rollouts.json").expanduser()
    embeddings = output.with_suffix(".safetensors")
    check_output(output, (".json",), config.overwrite)
    check_output(embeddings, (".safetensors",), config.overwrite)

    from lever_grpo import ranks  # torch loads once the settings hold
    from lever_grpo.recipes.selector import reader_task
    from lever_grpo.stages.devices import launch

    device = launch(config.trainer)
    task = ranks.on_all(lambda: reader_task(config, device))
    groups = task.collect()
    ranks.on_first(lambda: task.write(groups, output, embeddings))
    console.say(f"Wrote {len(groups)} groups. Train on them with data.rollouts={output}")


if __name__ == "__main__":
    main("collect", run)
