"""The order of a run: evaluate, RCE or SFT, evaluate, GRPO, evaluate, export.

A resumed run goes the same way. Each stage picks up its own checkpoint and runs what is left.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL.Image import Image
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ProgressBar

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Prediction
from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.diagnostics.evidence import Validation
from lever_grpo.errors import Paused, Stopped, Unscorable
from lever_grpo.runs import checkpoints
from lever_grpo.runs.checkpoint_metric import checkpoint_score
from lever_grpo.runs.context import RunContext
from lever_grpo.runs.export import write_export
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.metrics_logger import MetricsLogger
from lever_grpo.runs.results import Results
from lever_grpo.runtime import console, ranks
from lever_grpo.training.best_weights import BestWeights
from lever_grpo.training.callbacks import CompletionsLog, DoctorCallback, RunLog
from lever_grpo.training.checkpointing import Checkpointing
from lever_grpo.training.grpo import GRPOModule
from lever_grpo.training.module import StageModule
from lever_grpo.training.signals import HeldSignals
from lever_grpo.training.trainer import StageTrainer
from lever_grpo.training.user_callbacks import UserCallbacks


@dataclass
class Pipeline:
    """Takes a run through its stages, and fills in its folder and its results on the way."""

    context: RunContext
    doctor: Doctor
    folder: RunFolder
    logger: MetricsLogger
    results: Results
    user: UserCallbacks
    deadline: float  # of `trainer.max_time`, on the clock of `time.monotonic`
    steps: int = 0  # of the stages that have ended

    def run(self, stages: Sequence[StageModule]) -> None:
        """Evaluate the start, train and evaluate each stage, and export the best weights."""
        context = self.context
        context.task.set_cache_dir(self.folder.checkpoint("grpo").parent)
        if context.config.branch_from:
            context.strategy.begin_stage("grpo")
            context.strategy.load_state_dict((self._checkpoint("parent") or {})["state_dict"])
        try:
            with self.doctor.stop_if_unscorable():
                val = self._check_and_evaluate_start()
                for module in stages:
                    best_val = self._train(module, val)
                    self.results.titles[module.stage] = f"after {module.title}"
                    val = self._evaluate(module.stage, best_val)
        except (Paused, Stopped):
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

    def _checkpoint(self, name: str) -> dict[str, Any] | None:
        path = self.folder.checkpoint(name)
        return ranks.on_all(lambda: checkpoints.load(path, self.context.strategy.allocate))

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
        self._log("val", self._first_step, task.summarise(val), val, task.val)
        self.doctor.record_start(val)
        if not task.brings_groups:
            self.doctor.check_stored_groups()
        return val

    def _train(self, module: StageModule, val: list[Prediction]) -> list[Prediction]:
        """Run or resume a stage, load its best weights, and return their validation results."""
        report = partial(self._report_validation, module)
        confidence = self.context.config.checkpoint.confidence if module.stage == "grpo" else 0
        best = BestWeights(self.context, val, report, self._first_step, confidence)
        self._restore(module, best)
        summary = self.results.stages.setdefault(module.stage, {"title": module.title})
        summary |= {"first_step": self._first_step} if self._first_step else {}
        summary["trained"] = self.context.policy.describe_trained()
        if not module.finished:
            console.say(f"{module.title} trains {summary['trained']}.")
        try:
            self._fit(module, best)
        except (Paused, Stopped, Unscorable):
            self._keep_best(module, best)
            raise
        finally:
            curve = [{"step": step, **metrics} for step, metrics in best.curve.items()]
            summary |= {"steps": module.steps_done, "validations": curve}
        if module.ended_early:
            position = f"step {module.steps_done} of {module.data.total_steps}"
            console.say(f"A callback has ended {module.title} at {position}.")
            summary["ended_early"] = True
        self._keep_best(module, best)
        return best.kept.predictions

    def _restore(self, module: StageModule, best: BestWeights) -> None:
        """Prepare a stage and its callbacks: from its checkpoint, from a parent's, or afresh."""
        saved = self._checkpoint(module.stage)
        if saved is None and self._first_step and isinstance(module, GRPOModule):
            module.prepare(module.branching(self._checkpoint("parent") or {}))
        else:
            module.prepare(saved)
        self.user.begin_stage(module.stage, saved.get("callbacks", {}) if saved else {})
        if saved is not None:
            best.restore(saved["best"])
            self.doctor.load_state_dict(saved.get("doctor"))

    def _keep_best(self, module: StageModule, best: BestWeights) -> None:
        """End a stage by loading the weights that validated best, and noting their step."""
        summary = self.results.stages[module.stage]
        summary |= {"kept_step": best.kept.step, **best.change_from_start(best.kept)}
        module.load_state_dict(best.kept.weights)
        self.steps += module.steps_done

    def _fit(self, module: StageModule, best: BestWeights) -> None:
        """Make the stage's remaining steps, if it has any."""
        step = module.steps_done
        # A checkpoint may be from before its step's validation, or from an earlier end.
        had_ended = ranks.on_rank_zero(lambda: self.folder.read_predictions(module.stage, "val"))
        if module.finished or had_ended or module.has_passed(module.eval_every):
            best.catch_up(step)
        if module.finished:
            module.drop_checkpoint()
            return
        ranks.on_rank_zero(lambda: self.folder.forget_predictions(module.stage))
        ranks.on_rank_zero(lambda: self.logger.rewind(self.steps + step))
        ranks.on_rank_zero(
            lambda: self.folder.write_progress(module.stage, module.data.total_steps)
        )
        self.doctor.begin_stage(step, module.peak_lr, module.reference)

        config = self.context.config
        has_own_bar = any(isinstance(x, ProgressBar) for x in self.user.callbacks)
        bar_length = module.data.total_steps
        if has_own_bar or not config.trainer.enable_progress_bar:
            bar_length = 0
        with console.progress(module.title, bar_length) as advance, HeldSignals() as signals:
            advance(step)
            callbacks: list[Callback] = [Checkpointing(self.logger, signals, self.deadline)]
            callbacks += [RunLog(self.logger, advance)]
            if isinstance(config, LanguageConfig) and module.stage == "grpo":
                callbacks += [CompletionsLog(config.completions, self.logger)]
            callbacks += [DoctorCallback(self.doctor), best]
            options = self.user.trainer_options(module.stage, self.logger.loggers)
            StageTrainer(module, callbacks, self.user.callbacks, self.steps, **options).fit_stage()

    def _report_validation(self, module: StageModule, best: BestWeights) -> None:
        """Log a stage's latest validation, and show it to the doctor."""
        latest = best.latest
        metrics = best.curve[latest.step]
        self._log(
            "val", self.steps + latest.step, metrics, latest.predictions, self.context.task.val
        )
        if module.stage == "grpo":
            ranks.on_rank_zero(
                lambda: self.folder.write_validation(latest.step, latest.predictions)
            )
        evidence = Validation(
            stage=module.stage,
            title=module.title,
            step=latest.step,
            steps=module.data.total_steps,
            count=len(best.curve) - 1,
            start=best.start.predictions,
            latest=latest.predictions,
            best=best.kept.predictions,
            best_step=best.kept.step,
            metrics=metrics,
            first_step=self._first_step,
        )
        self.doctor.after_validation(evidence)

    def _save_untrained(self) -> None:
        """Save the starting weights if no stage has saved, so that a stop leaves a checkpoint."""
        path = self.folder.checkpoint
        if not ranks.on_rank_zero(lambda: path("pretrain").exists() or path("grpo").exists()):
            state = {"state_dict": self.context.strategy.state_dict()}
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
        step = self.steps or self._first_step
        self._log(f"test/{name}", step, task.summarise(test), test, task.test)
        return val

    def _log(
        self,
        name: str,
        step: int,
        metrics: Mapping[str, float],
        rows: Sequence[Prediction],
        examples: Sequence[Any],
    ) -> None:
        """Log an evaluation, with a picture of each answer if the task draws them."""
        task = self.context.task

        def draw(prediction: Prediction) -> list[Image]:
            return task.pictures(examples[prediction.id], prediction)

        self.logger.log_evaluation(name, step, metrics, rows, draw if task.draws_answers else None)

    def _predict(
        self, name: str, split: str, known: list[Prediction] | None = None
    ) -> list[Prediction]:
        """Return a split's predictions from the run folder, or else make and write them."""
        predictions = ranks.on_rank_zero(lambda: self.folder.read_predictions(name, split))
        if not predictions:
            predictions = known or self.context.predict(getattr(self.context.task, split), name)
            ranks.on_rank_zero(lambda: self.folder.write_predictions(name, split, predictions))
        return predictions
