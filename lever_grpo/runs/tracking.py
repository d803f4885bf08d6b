"""Logging to Weights & Biases, whose failure never ends a run."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from PIL.Image import Image
from pytorch_lightning.loggers import Logger, WandbLogger

from lever_grpo.config.keys import flatten
from lever_grpo.config.schema import Wandb
from lever_grpo.core.rollouts import SAMPLES, Prediction
from lever_grpo.core.seeds import digest
from lever_grpo.runs.folder import SweepJob
from lever_grpo.runtime import console

Lines = dict[str, tuple[list[float], list[float]]]  # by name: the x and the y of each point
Draw = Callable[[Prediction], Sequence[Image]]
_STEP = "trainer/global_step"
_LONGEST_TAG = 64  # characters; W&B refuses a longer one


class Tracker:
    """One W&B run that covers both stages. It goes offline instead of waiting for a login.

    A run that the user has started is left alone.
    """

    def __init__(
        self,
        settings: Wandb,
        config: Mapping[str, Any],
        folder: Path,
        run_id: str,
        sweep_job: SweepJob | None,
        job_type: str = "train",
    ) -> None:
        import wandb  # slow, and not needed with logger=none

        self.examples = settings.examples
        self.run: Any = None  # once W&B has failed
        self._has_users_run = wandb.run is not None
        # W&B can't take a step back, so what it has been sent is noted for a resumed run.
        self._sent_file = folder / "wandb" / f"sent-{run_id}.txt"
        self._sent = set(self._sent_file.read_text().split() if self._sent_file.exists() else ())
        if sweep_job:
            name, group = settings.name or sweep_job.name, settings.group or sweep_job.sweep.name
            settings = settings.model_copy(update={"name": name or None, "group": group})
            config = {**config, **flatten(config), "arm": sweep_job.arm}
        tags = [*filter(None, os.environ.get("WANDB_TAGS", "").split(",")), *settings.tags]
        with self._surviving_failure():
            mode = _mode(settings)
            self.run = wandb.init(
                dir=folder,
                id=run_id,
                mode=mode,
                resume="allow",  # offline too, or syncing a later part would replace the first
                reinit="create_new" if self._has_users_run else "default",
                config=dict(config),
                job_type=job_type,
                tags=[*dict.fromkeys(tag[:_LONGEST_TAG] for tag in tags if tag)],
                settings=wandb.Settings(silent=mode != "online", console="off"),
                **settings.model_dump(include={"project", "entity", "name", "group"}),
            )
            self.run.define_metric("*", step_metric=_STEP)
            if mode == "offline":
                path = Path(self.run.dir).parent
                console.say(f"W&B is offline. To upload later: wandb login, then wandb sync {path}")

    @property
    def loggers(self) -> list[Logger]:
        """The run as Lightning's logger, for callbacks, unless W&B has failed."""
        return [_CallbackLogger(self)] if self.run else []

    def log(self, metrics: Mapping[str, Any], step: int, identity: object = None) -> None:
        """Log the metrics that are not None at `step`, unless that step has had these already.

        `identity` says whether it has, and is by default the metrics' names.
        """
        key = digest(step, identity or sorted(metrics))[:16]
        if self.run and key not in self._sent:
            with self._surviving_failure():
                self.run.log({k: x for k, x in metrics.items() if x is not None} | {_STEP: step})
                self._sent_file.parent.mkdir(exist_ok=True)
                with self._sent_file.open("a") as file:
                    print(key, file=file)

    def log_examples(
        self, name: str, predictions: Sequence[Prediction], step: int, draw: Draw | None
    ) -> None:
        """Log the first `logger.examples` predictions as the table `name`."""
        rows = [
            {key: _as_text(value) for key, value in prediction.details.items() if key != SAMPLES}
            | prediction.scores
            | ({"picture": draw(prediction)[0]} if draw else {})
            for prediction in predictions[: self.examples]
        ]
        self.log_rows(name, rows, step)

    def log_rows(self, name: str, rows: Sequence[Mapping[str, Any]], step: int) -> None:
        """Log any rows as the table `name`, with a column for each key that one of them has."""
        if self.run and rows:
            with self._surviving_failure():
                self.log({name: _table(rows)}, step)

    def finish_with(
        self,
        tables: Mapping[str, Sequence[Mapping[str, Any]]],
        charts: Mapping[tuple[str, str], Lines],
    ) -> None:
        """Log tables by name, and line charts by the names of their y and x. Then end the run."""
        import wandb

        if self.run is None:
            return
        with self._surviving_failure():
            logged: dict[str, Any] = {name: _table(rows) for name, rows in tables.items()}
            for (y, x), lines in charts.items():
                xs, ys = zip(*lines.values(), strict=True)
                logged[f"{y} by {x}"] = wandb.plot.line_series([*xs], [*ys], [*lines], y, xname=x)
            self.run.log(logged)
            self.run.finish()

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Log the run's status, scores and findings, and end the W&B run."""
        if self.run is None:
            return
        columns = ("severity", "code", "when", "message")
        findings = [{column: each[column] for column in columns} for each in summary["findings"]]
        with self._surviving_failure():
            scores = {key: summary[key] for key in ("status", "eval", "val")}
            self.run.summary.update(flatten(scores))
            self.run.summary["findings"] = ", ".join(finding["code"] for finding in findings)
            if findings:
                self.run.log({"doctor/findings": _table(findings)})
            self.run.finish(exit_code=int(summary["status"] in ("stopped", "failed")))

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        """If W&B fails within the block, warn and stop using it.

        Its own process may die: SLURM's SIGTERM reaches it too, before the run has saved.
        """
        import wandb

        try:
            yield
        except Exception as error:  # W&B raises many types for a lost connection
            console.warn(f"W&B has failed, and the run goes on without it: {error!r}")
            self.run = None
            if not self._has_users_run:  # so that the sweep's next job starts a new W&B process
                with contextlib.suppress(Exception):
                    wandb.teardown(exit_code=1)


class _CallbackLogger(WandbLogger):
    """Lightning's W&B logger, whose failure to log ends no training."""

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(experiment=tracker.run)
        self._tracker = tracker

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._tracker.log(metrics, step or 0)


def _table(rows: Sequence[Mapping[str, Any]]) -> Any:
    import wandb

    def cell(value: object) -> object:
        if isinstance(value, Image):
            return wandb.Image(value)
        return _as_text(value) if isinstance(value, list | dict) else value

    columns: list[Any] = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[cell(row.get(column)) for column in columns] for row in rows]
    return wandb.Table(columns, cells, allow_mixed_types=True)


def _mode(settings: Wandb) -> Literal["online", "offline", "disabled"]:
    """Return W&B's mode: online only if there is an API key and nothing asks for offline."""
    import wandb

    requested = os.environ.get("WANDB_MODE")
    if requested == "disabled":
        return "disabled"
    if settings.offline or requested in ("offline", "dryrun"):
        return "offline"
    # With no prompt and no verifying, this only looks for a key, and contacts nothing.
    return "online" if wandb.login(prompt=False, verify=False) else "offline"


def _as_text(value: object) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
