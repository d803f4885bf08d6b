"""Scoring a finished run, one of its kept steps or an untrained model on the test data."""

from collections.abc import Mapping
from contextlib import closing, nullcontext
from pathlib import Path

from lever_grpo.commands.job import Job
from lever_grpo.config.schema import Config
from lever_grpo.errors import UserError
from lever_grpo.runs.export import Export
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.settings_file import config_to_dict
from lever_grpo.runtime import console
from lever_grpo.runtime.cluster import is_first_rank

_SAMPLING_KEYS = {f"sampling.{name}" for name in ("temperature", "top_p", "top_k", "min_p")}


def evaluate(job: Job) -> None:
    """Check the command's settings, and evaluate the run that `run=` names, or else a model."""
    folder, keys = RunFolder(job.folder), set(job.overridden_keys)
    if job.arguments["run"] is None and keys & {"experiment", "model", "model.name", "init_from"}:
        if job.step:
            raise UserError("step names a step of run=DIR, which is not set.")
        _evaluate(_checked(job.config(), keys), None, folder, {})
        return
    source = Path(job.required("run", "DIR")).expanduser().resolve()
    with job.export() as export:
        if "data.test" in keys:  # the run's cap was for other rows
            export.values["data"]["max_test"] = "auto"
        config = _checked(job.config_of_run(export.values, "evaluate"), keys)
        if folder.path in (source, export.path, export.path.parent):
            raise UserError("evaluate needs an output folder other than the run's own.")
        about = {"run": str(source), "step": export.step} if job.step else {"run": str(export.path)}
        _evaluate(config, export, folder, about)


def _checked(config: Config, overridden_keys: set[str]) -> Config:
    """Return the config, unless the command line has set what greedy decoding ignores."""
    for key in () if config.eval.samples else overridden_keys & _SAMPLING_KEYS:
        raise UserError(f"{key} would have no effect on evaluate, unless eval.samples is set.")
    return config


def _evaluate(
    config: Config, export: Export | None, folder: RunFolder, about: Mapping[str, object]
) -> None:
    """Lock the output folder, and score the policy and the baselines into it."""
    with folder.locked() if is_first_rank(config.trainer.ranks) else nullcontext():
        _score(config, export, folder, about)


def _score(
    config: Config, export: Export | None, folder: RunFolder, about: Mapping[str, object]
) -> None:
    """Score the policy and the baselines on the test data, and write out the results."""
    from lever_grpo.engine.finished import serving
    from lever_grpo.recipes import recipe_for
    from lever_grpo.runs.context import RunContext
    from lever_grpo.runs.results import Results
    from lever_grpo.runtime import ranks  # torch loads once the settings hold
    from lever_grpo.strategies.base import TrainStrategy
    from lever_grpo.strategies.launch import launch

    device = launch(config.trainer)
    ranks.on_rank_zero(lambda: folder.check_free(config.overwrite))
    recipe = recipe_for(config)
    policy, task = ranks.on_all(lambda: recipe.reopen(config, export, device))
    runner = recipe.make_runner(config, policy, task)
    context = RunContext(config, task, runner, TrainStrategy(policy, config))
    ranks.on_all(lambda: task.identity)  # before a reward's own variables can change
    results = Results(
        task, titles={"grpo": f"step {export.step}"} if export and export.step else {}
    )
    with closing(task), serving(context.sampler, policy, task.test):
        for entry in (*task.baselines(), export.stage if export else "start"):
            results.test[entry] = context.predict(task.test, entry)
    if ranks.rank() == 0:
        folder.clear()
        for entry, predictions in results.test.items():
            folder.write_predictions(entry, "test", predictions)
        summary = results.summary("finished", config.seed)
        folder.write_summary({**summary, **about, "settings": config_to_dict(config)})
        results.show()
        console.say(f"The scores are in {folder.path}")
