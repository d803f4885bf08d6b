"""The order of a run: evaluate, pretrain, evaluate, GRPO, evaluate.

A resumed run goes the same way. Each stage picks up its own checkpoint and runs what is left.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lever_grpo import console, ranks
from lever_grpo.config.schema import Config
from lever_grpo.groups import Prediction
from lever_grpo.policies.protocol import Policy
from lever_grpo.runs import checkpoints
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.journal import Journal
from lever_grpo.runs.results import Results
from lever_grpo.stages.devices import fit, make_trainer
from lever_grpo.stages.module import StageModule
from lever_grpo.stages.supervisor import Supervisor
from lever_grpo.stages.validation import Keeper, predict, score
from lever_grpo.tasks.protocol import Predictor, Task


class Pipeline:
    def __init__(
        self,
        config: Config,
        policy: Policy[Any],
        task: Task[Any],
        folder: RunFolder,
        journal: Journal,
        results: Results,
    ) -> None:
        self.config = config
        self.policy = policy
        self.task = task
        self.folder = folder
        self.journal = journal
        self.results = results
        self.steps = 0  # of the stages that have ended

    def run(self, stages: Sequence[StageModule]) -> None:
        self.task.remember_in(self.folder.checkpoint("grpo").parent)
        for entry, predictor in self.task.contenders("start", self.policy).items():
            val = self._evaluate(entry, predictor)
        score(self.task, val, self.config.checkpoint.metric)  # a wrong name should fail now
        self._log_validation(0, self.task.summarise(val), val)
        for module in stages:
            kept = self._train(module, val)
            self.results.titles[entry := module.stage] = f"after {module.title}"
            val = self._evaluate(entry, partial(self.task.evaluate, self.policy), kept)
        about = {"stage": entry, "data_fingerprint": self.task.fingerprint}
        ranks.on_first(lambda: self.folder.write_export(self.policy.export, self.config, about))

    def _train(self, module: StageModule, val: list[Prediction]) -> list[Prediction]:
        """Load the weights that validation prefers into the policy; give their results."""
        keeper = Keeper(
            self.policy, self.task, self.config.checkpoint.metric, val, self._log_validation
        )
        path = self.folder.checkpoint(module.stage)
        saved = checkpoints.load(path)
        module.prepare(saved)
        if saved is not None:
            keeper.restore(saved["best"])
        if not module.finished:
            self._fit(module, keeper, path)
        # After the checkpoint, so that a run resumed with a later end equals an unbroken one.
        keeper.validate(module.steps_done)
        self.policy.load_weights(keeper.best.weights)
        self.steps += module.steps_done
        self.results.stages[module.stage] = {
            "title": module.title,
            "steps": module.steps_done,
            "kept_step": keeper.best.step,
            **keeper.change(keeper.best),
        }
        return keeper.best.predictions

    def _fit(self, module: StageModule, keeper: Keeper, checkpoint: Path) -> None:
        ranks.on_first(lambda: self.folder.forget_predictions(module.stage))
        self.journal.rewind(self.steps + module.steps_done)
        with console.progress(module.title, module.total_steps) as advance:
            advance(module.steps_done)
            supervisor = Supervisor(module, keeper, self.journal, checkpoint, self.steps, advance)
            trainer = make_trainer(self.config.trainer, [supervisor])
            fit(trainer, module)
        module.to(trainer.strategy.root_device)  # `fit` leaves it on the CPU

    def _evaluate(
        self, entry: str, predictor: Predictor[Any], val: list[Prediction] | None = None
    ) -> list[Prediction]:
        title = f"Evaluating {self.results.titles.get(entry, entry)}"
        with console.progress(title, len(self.task.val) + len(self.task.test)) as advance:
            val = self._predict(entry, "val", lambda: val or predict(predictor, self.task.val))
            advance(len(val))
            test = self._predict(entry, "test", lambda: predict(predictor, self.task.test))
            advance(len(test), f"val accuracy {100 * self.task.summarise(val)['accuracy']:.1f}")
        self.results.val[entry], self.results.test[entry] = val, test
        self.journal.log_evaluation(f"test/{entry}", self.steps, self.task.summarise(test), test)
        return val

    def _predict(
        self, entry: str, split: str, make: Callable[[], list[Prediction]]
    ) -> list[Prediction]:
        """A resumed run finds those that it has made already."""
        predictions = ranks.on_first(lambda: self.folder.read_predictions(entry, split))
        if not predictions:
            predictions = make()
            ranks.on_first(lambda: self.folder.write_predictions(entry, split, predictions))
        return predictions

    def _log_validation(self, step: int, metrics: dict[str, float], rows: list[Prediction]) -> None:
        self.journal.log_evaluation("val", self.steps + step, metrics, rows)
