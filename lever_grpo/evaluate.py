"""evaluate run=DIR [data.test=FILE]: score a finished run beside its baselines."""

from functools import partial

from lever_grpo import console
from lever_grpo.commands.job import Job, main
from lever_grpo.config.schema import Config
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import Export, RunFolder

_SETTINGS = (
    *("cache_dir", "overwrite", "trainer", "model", "reader", "reward"),
    *("selector.shots", "selector.pool", "selector.pool_size"),
    *("data.test", "data.max_test", "data.skip_bad_rows"),
    *("data.input_column", "data.target_column", "data.task_column"),
)


def run(job: Job) -> None:
    export, folder = Export(job.required("run", "DIR")), RunFolder(job.folder)
    job.allow_only(_SETTINGS, "evaluate")
    config = job.config(export.values | job.of_this_machine())
    if folder.path in (export.path, export.path.parent):
        raise UserError("evaluate needs an output folder other than the run's own.")
    _evaluate(config, export, folder)


def _evaluate(config: Config, export: Export, folder: RunFolder) -> None:
    from lever_grpo import ranks  # torch loads once the settings hold
    from lever_grpo.recipes import recipe_for
    from lever_grpo.runs.results import Results
    from lever_grpo.stages.devices import launch
    from lever_grpo.stages.validation import predict

    device = launch(config.trainer)
    ranks.on_first(lambda: folder.check_free(config.overwrite))
    policy, task = ranks.on_all(lambda: recipe_for(config).reopen(config, export.path, device))
    results = Results(scored_by=task.scored_by, fingerprint=task.fingerprint)
    for entry, predictor in {
        **task.baselines(),
        export.stage: partial(task.evaluate, policy),
    }.items():
        results.test[entry] = predict(predictor, task.test)
    if ranks.index() == 0:
        folder.clear()
        for entry, predictions in results.test.items():
            folder.write_predictions(entry, "test", predictions)
        folder.write_summary(results.summary("finished", config.seed) | {"run": str(export.path)})
        results.show()
        console.say(f"The scores are in {folder.path}")


if __name__ == "__main__":
    main("evaluate", run)
