"""export run=DIR [step=N] [merge=true] output=DIR: write a run's weights as a folder to use."""

from pathlib import Path

from lever_grpo.commands.command_line import main
from lever_grpo.commands.job import Job
from lever_grpo.errors import UserError
from lever_grpo.runtime import console


def run(job: Job) -> None:
    """Write the export of the run, or of its `step`, into the folder `output`."""
    source = job.required("run", "DIR")
    output = Path(job.required("output", "DIR")).expanduser().resolve()
    for key in set(job.overridden_keys) - {"step", "overwrite"}:
        raise UserError(f"{key} would have no effect on export.")
    if not isinstance(merge := job.arguments["merge"], bool):
        raise UserError(f"merge={merge} is neither true nor false.")
    dtype = job.arguments["dtype"]
    if dtype not in ("float32", "bfloat16", "float16") or (dtype != "float32" and not merge):
        raise UserError(f"dtype={dtype} needs merge=true, and is float32, bfloat16 or float16.")
    _check_output(output, Path(source).expanduser().resolve(), job.values["overwrite"])

    from lever_grpo.commands.exporting import export_to  # torch loads after the checks

    export_to(output, source, job.step, merge, dtype)
    console.say(f"Wrote {output}")


def _check_output(output: Path, source: Path, overwrite: bool) -> None:
    """Refuse a folder that holds anything, unless that is another export and may be replaced."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    if output in (source, source / "export") or not (output / "lever_grpo.yaml").is_file():
        raise UserError(f"{output} is not this command's to replace. Choose another output=.")
    if not overwrite:
        raise UserError(
            f"{output} exists. Choose another output=, or replace it with overwrite=true."
        )


if __name__ == "__main__":
    main(__doc__, "export", run)
