"""predict run=DIR input=FILE output=FILE: a finished run's output for new rows."""

from pathlib import Path

from lever_grpo.commands.command_line import main
from lever_grpo.commands.job import Job
from lever_grpo.data.files import check_output, write_json, write_jsonl
from lever_grpo.errors import UserError
from lever_grpo.recipes import recipe_for
from lever_grpo.runs.export import Export
from lever_grpo.runs.settings_file import FORMAT_VERSION
from lever_grpo.runtime import console


def run(job: Job) -> None:
    """Write the finished run's output for each row of `input` into `output`."""
    with job.export() as export:
        _predict(job, export)


def _predict(job: Job, export: Export) -> None:
    source = job.required("input", "FILE")
    output = Path(job.required("output", "FILE")).expanduser()
    config = job.config_of_run(export.values, "predict")
    check_output(output, (".jsonl", ".json"), config.overwrite)

    files_dir = output.absolute().with_name(f"{output.stem}_files")
    if files_dir.exists() and not config.overwrite:
        raise UserError(
            f"{files_dir} exists. Choose another output=, or replace it with overwrite=true."
        )

    from lever_grpo.strategies.launch import (
        launch,  # torch loads only after the settings are checked
    )

    trained = recipe_for(config).load(config, export.path, launch(config.trainer))
    predictions = trained.predict_file(source, files_dir)
    rows = [{"format_version": FORMAT_VERSION, **row} for row in predictions]
    (write_jsonl if output.suffix == ".jsonl" else write_json)(output, rows)
    console.say(f"Wrote {len(rows)} rows to {output}")


if __name__ == "__main__":
    main(__doc__, "predict", run)
