"""The order of a run: evaluate, RCE or SFT, evaluate, GRPO, evaluate, export.

A resumed run goes the same way. Each stage picks up its own checkpoint and runs what is left.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Prediction
from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.diagnostics.evidence import Validation
from lever_grpo.errors import Stopped, Unscorable, UserError
from lever_grpo.runs import checkpoints
from lever_grpo.runs.checkpoint_metric import checkpoint_score
from lever_grpo.runs.context import RunContext
from lever_grpo.runs.export import write_export
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.metrics_logger import MetricsLogger
from lever_grpo.runs.results import Results
from lever_grpo.runtime import console, ranks
from lever_grpo.training.add_ons import AddOns, PublishingCallback
from lever_grpo.training.callbacks import (
    CheckpointCallback,
    CompletionsCallback,
    DoctorCallback,
    LoggingCallback,
)
from lever_grpo.training.grpo import GRPOModule
from lever_grpo.training.module import StageModule
from lever_grpo.training.signals import HeldSignals
from lever_grpo.training.validation import ValidationCallback


@dataclass
class Pipeline:
    """Takes a run through its stages, and fills in its folder and its results on the way."""

    context: RunContext
    doctor: Doctor
    folder: RunFolder
    logger: MetricsLogger
    results: Results
    add_ons: AddOns
    steps: int = 0  # of the stages that have ended

    def run(self, stages: Sequence[StageModule]) -> None:
        """Evaluate the start, train and evaluate each stage, and export the best weights."""
        context = self.context
        context.task.set_cache_dir(self.folder.checkpoint("grpo").parent)
        if context.config.branch_from:
            context.strategy.begin_stage("grpo")
            context.strategy.load_state_dict(self._parent_checkpoint()["weights"])
        try:
            with self.doctor.stop_if_unscorable():
                val = self._check_and_evaluate_start()
                for module in stages:
                    best_val = self._train(module, val)
                    self.results.titles[module.stage] = f"after {module.title}"
                    val = self._evaluate(module.stage, best_val)
        except Stopped:
            self._save_untrained()
            if self.steps:
                self._export([*self.results.stages][-1])
            raise
        findings = self.doctor.finding_log.findings
        self.results.warnings = {finding.code: finding.evidence for finding in findings}
        self._export(stages[-1].stage if stages else "start")

    @property
    def _first_step(self) -> int:
        """The number of GRPO steps that a branch's parent had made, and 0 for any other run."""
        config = self.context.config
        return config.step if config.branch_from and isinstance(config.step, int) else 0

    def _parent_checkpoint(self) -> dict[str, Any]:
        path, allocate = self.folder.checkpoint("parent"), self.context.strategy.allocate
        saved = ranks.on_all(lambda: checkpoints.load(path, allocate))
        assert saved is not None
        return saved

    def _export(self, stage: str) -> None:
        """Write the present weights, which are this stage's best, as the run's export."""
        context = self.context
        about: dict[str, object] = {"stage": stage, "data_fingerprint": context.task.fingerprint}
        about |= {"scores": self.results.card_scores(), "scored_by": context.task.scored_by}
        about |= {"longest_sequence": context.task.longest_sequence}
        context.strategy.release()
        write = partial(write_export, self.folder.export, context.policy.export, context.config)
        ranks.on_rank_zero(lambda: write(about))

    def _check_and_evaluate_start(self) -> list[Prediction]:
        """Run the first checks and evaluations, and return the start's validation results."""
        task = self.context.task
        self.doctor.preflight()
        if task.brings_groups:  # what is quick to check comes first
            self.doctor.check_stored_groups()
        for name in (*task.baselines(), "start"):
            val = self._evaluate(name)
        checkpoint_score(self.context.config, task.summarise(val))  # a wrong name should fail now
        self.logger.log_evaluation("val", self._first_step, task.summarise(val), val)
        self.doctor.record_start(val)
        if not task.brings_groups:
            self.doctor.check_stored_groups()
        return val

    def _train(self, module: StageModule, val: list[Prediction]) -> list[Prediction]:
        """Run or resume a stage, load its best weights, and return their validation results."""
        strategy, path = self.context.strategy, self.folder.checkpoint(module.stage)
        report = partial(self._report_validation, module)
        confidence = self.context.config.checkpoint.confidence if module.stage == "grpo" else 0
        validation = ValidationCallback(self.context, val, report, self._first_step, confidence)
        saved = ranks.on_all(lambda: checkpoints.load(path, strategy.allocate))
        if saved is None and self._first_step and isinstance(module, GRPOModule):
            module.prepare(module.branching(self._parent_checkpoint()))
        else:
            module.prepare(saved)
        self.add_ons.begin_stage()
        if saved is not None:
            self.add_ons.load_state_dict(saved.get("callbacks", {}))
            validation.load_state_dict(saved["best"])
            self.doctor.load_state_dict(saved.get("doctor"))
        del saved  # a full model's optimiser is large
        summary = self.results.stages.setdefault(module.stage, {"title": module.title})
        summary |= {"first_step": self._first_step} if self._first_step else {}
        try:
            if module.finished:
                module.drop_saved_state()
            else:
                self._fit(module, validation)
            validation.validate(module.steps_done)  # of a stage that a callback has ended
        except (Stopped, Unscorable):
            self._keep_best(module, validation)
            raise
        finally:
            curve = [{"step": step, **metrics} for step, metrics in validation.curve.items()]
            summary |= {"steps": module.steps_done, "validations": curve}
        self._keep_best(module, validation)
        return validation.best.predictions

    def _keep_best(self, module: StageModule, validation: ValidationCallback) -> None:
        """End a stage by loading the weights that validated best, and noting their step."""
        best, summary = validation.best, self.results.stages[module.stage]
        summary |= {"kept_step": best.step, **validation.change_from_start(best)}
        self.context.strategy.load_state_dict(best.weights)
        self.steps += module.steps_done

    def _fit(self, module: StageModule, validation: ValidationCallback) -> None:
        """Run the stage's remaining steps under its callbacks."""
        if ranks.on_rank_zero(lambda: bool(self.folder.read_predictions(module.stage, "val"))):
            validation.validate(module.steps_done)  # its earlier end, which may be its best
        ranks.on_rank_zero(lambda: self.folder.forget_predictions(module.stage))
        ranks.on_rank_zero(lambda: self.logger.rewind(self.steps + module.steps_done))
        self.doctor.begin_stage(module.stage, module.steps_done, module.peak_lr)

        def other_state() -> dict[str, object]:
            state = {"best": validation.state_dict(), "doctor": self.doctor.state_dict()}
            return state | {"callbacks": self.add_ons.state_dict()}

        path, total = self.folder.checkpoint(module.stage), module.total_steps
        with console.progress(module.title, total) as advance, HeldSignals() as signals:
            advance(module.steps_done)
            callbacks = [
                *self._logging_callbacks(module, advance),
                validation,
                DoctorCallback(self.doctor),
                *self.add_ons.callbacks,
                CheckpointCallback(path, other_state, self.logger, signals),
            ]
            options = self.add_ons.trainer_options(module.stage, self.logger.loggers)
            try:
                module.strategy.fit(module, callbacks, **options)
            except MisconfigurationException as error:
                raise UserError(f"Lightning can't use a callback or a logger: {error}") from error
        if not module.finished:
            console.say(
                f"A callback has ended {module.title} at step {module.steps_done} of {total}."
            )
            self.results.stages[module.stage]["ended_early"] = True

    def _logging_callbacks(
        self, module: StageModule, advance: Callable[..., None]
    ) -> list[Callback]:
        config = self.context.config
        callbacks: list[Callback] = [LoggingCallback(self.logger, self.steps, advance)]
        if isinstance(config, LanguageConfig) and module.stage == "grpo":
            callbacks.append(CompletionsCallback(config.completions, self.logger, self.steps))
        if self.add_ons.callbacks:
            callbacks.append(PublishingCallback(self.steps))
        return callbacks

    def _report_validation(self, module: StageModule, validation: ValidationCallback) -> None:
        latest, best = validation.latest, validation.best
        metrics = validation.curve[latest.step]
        self.logger.log_evaluation("val", self.steps + latest.step, metrics, latest.predictions)
        when = module.stage, module.title, latest.step, module.total_steps
        predictions = validation.start.predictions, latest.predictions, best.predictions
        count = len(validation.curve) - 1
        evidence = Validation(*when, count, *predictions, best.step, metrics, self._first_step)
        self.doctor.after_validation(evidence)
        self.add_ons.after_validation(module, metrics)

    def _save_untrained(self) -> None:
        """Save the starting weights if no stage has saved, so that a stop leaves a checkpoint."""
        path = self.folder.checkpoint
        if not ranks.on_rank_zero(lambda: path("pretrain").exists() or path("grpo").exists()):
            state = {"weights": self.context.strategy.state_dict()}
            checkpoints.save(path("start"), state, self.context.config.checkpoint.shard_above_gb)

    def _evaluate(self, name: str, val: list[Prediction] | None = None) -> list[Prediction]:
        """Record a baseline's or stage's held-out results, and return those on validation."""
        task, title = self.context.task, f"Evaluating {self.results.titles.get(name, name)}"
        with console.progress(title, len(task.val) + len(task.test)) as advance:
            val = self._predict(name, "val", val)
            advance(len(val))
            test = self._predict(name, "test")
            advance(len(test), f"val accuracy {100 * task.summarise(val)['accuracy']:.1f}")
        self.results.val[name], self.results.test[name] = val, test
        self.logger.log_evaluation(
            f"test/{name}", self.steps or self._first_step, task.summarise(test), test
        )
        return val

    def _predict(
        self, name: str, split: str, known: list[Prediction] | None = None
    ) -> list[Prediction]:
        """Return a split's predictions from the run folder, or else make and write them."""
        predictions = ranks.on_rank_zero(lambda: self.folder.read_predictions(name, split))
        if not predictions:
            predictions = known or self.context.predict(getattr(self.context.task, split), name)
            ranks.on_rank_zero(lambda: self.folder.write_predictions(name, split, predictions))
        return predictions
