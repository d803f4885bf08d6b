"""The callback that keeps the weights which score best in validation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from statistics import fmean
from typing import Any

from pytorch_lightning import Callback

from lever_grpo.core.rollouts import Prediction
from lever_grpo.core.seeds import random_for
from lever_grpo.policies.protocol import Weights
from lever_grpo.runs.checkpoint_metric import checkpoint_score
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import console

_Report = Callable[["BestWeights"], None]  # called after each validation
_PERMUTATIONS = 400


@dataclass(frozen=True)
class ValidatedWeights:
    """The weights after some step of a stage, with their validation predictions."""

    step: int
    weights: Weights
    predictions: list[Prediction]


class BestWeights(Callback):
    """Keeps a stage's validation curve, and a copy of the weights that have scored best.

    The starting weights are the best if they beat all others with this `confidence`. Without one,
    they compete as any others do.
    """

    def __init__(
        self,
        context: RunContext,
        start: list[Prediction],
        report: _Report,
        first_step: int = 0,
        confidence: float = 0.0,
    ) -> None:
        self.context, self.report, self.confidence = context, report, confidence
        self.start = ValidatedWeights(first_step, context.strategy.state_dict(), start)
        self.kept = self.latest = self.start
        self.leader = self.start  # the best, but for a start that needs `confidence`
        self.curve = {first_step: context.task.summarise(start)}  # the metrics, by step

    def on_validation_batch_end(self, trainer: Any, module: Any, predictions: Any, *_: Any) -> None:
        self._record(module.steps_done, predictions)
        point = self.curve[module.steps_done]
        module.log_metrics({f"val/{x}": point[x] for x in ("weights_moved", "outputs_changed")})

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self.report(self)  # only now, when any weight average has been swapped out again

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        rows = list(map(asdict, self.leader.predictions))
        scored = {"predictions": rows, "curve": self.curve, "identity": self.context.task.identity}
        checkpoint["best"] = vars(self.leader) | scored

    def catch_up(self, step: int) -> None:
        """Validate a resumed checkpoint's weights, unless that was done before it was saved."""
        if step not in self.curve:
            self._record(step, self.context.predict(self.context.task.val))
            self.report(self)

    def _record(self, step: int, predictions: list[Prediction]) -> None:
        context = self.context
        self.latest = ValidatedWeights(step, context.strategy.state_dict(), predictions)
        self.curve[step] = context.task.summarise(predictions) | self.change_from_start(self.latest)
        is_first = self.confidence and self.leader is self.start
        if is_first or self._lead(predictions, self.leader.predictions) >= 0:
            self._set_leader(self.latest)

    def _set_leader(self, leader: ValidatedWeights) -> None:
        self.leader = leader
        self.kept = self.start if self.confidence and self._start_beats(leader) else leader

    def _start_beats(self, other: ValidatedWeights) -> bool:
        """Say whether the start is better by more than noise, in a paired permutation test."""
        lead = self._lead(self.start.predictions, other.predictions)
        if lead <= 0:
            return False
        pairs = list(zip(self.start.predictions, other.predictions, strict=True))
        as_large = 0
        for swaps in random_for("validation").integers(2, size=(_PERMUTATIONS, len(pairs))):
            swapped = (
                (pair[swap], pair[1 - swap]) for pair, swap in zip(pairs, swaps, strict=True)
            )
            as_large += self._lead(*zip(*swapped, strict=True)) >= lead
        return as_large / _PERMUTATIONS <= 1 - self.confidence

    def _lead(self, first: Sequence[Prediction], second: Sequence[Prediction]) -> float:
        """Return by how much the first predictions are better, with unscored ones as the worst."""
        task, config = self.context.task, self.context.config
        worst = min((x.scores for x in (*first, *second) if x.scores), key=itemgetter("reward"))
        as_worst = {} if "unscored" in config.checkpoint.metric else worst | {"accuracy": 0.0}
        scores = [
            checkpoint_score(
                config,
                task.summarise([x if x.scores else replace(x, scores=as_worst) for x in rows]),
            )
            for rows in (first, second)
        ]
        return scores[0] - scores[1]

    def change_from_start(self, now: ValidatedWeights) -> dict[str, float]:
        """Measure how far the weights and the greedy outputs have moved since the stage began."""
        distance = self.context.strategy.distance(self.start.weights, now.weights)
        pairs = zip(now.predictions, self.start.predictions, strict=True)
        changed = fmean(new.actions != old.actions for new, old in pairs)
        return {"weights_moved": distance, "outputs_changed": changed}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Restore the best weights. If the grader has changed since, score them again."""
        step, curve = saved["step"], saved.get("curve", {})
        predictions = [Prediction(**row) for row in saved["predictions"]]
        weights = self.context.strategy.kept(saved["weights"])
        if saved.get("identity") != self.context.task.identity:
            earlier, predictions = predictions, self._predict_with(weights)
            if [x.scores for x in earlier] != [x.scores for x in predictions]:
                console.say("The scores have changed, so the best weights are rated again.")
                change = self.change_from_start(ValidatedWeights(step, weights, predictions))
                curve = {step: self.context.task.summarise(predictions) | change}
        self.curve = dict(sorted((curve | self.curve).items()))
        if step != self.start.step:
            self.latest = ValidatedWeights(step, weights, predictions)
            self._set_leader(self.latest)

    def _predict_with(self, weights: Weights) -> list[Prediction]:
        strategy = self.context.strategy
        present = strategy.state_dict()
        strategy.load_state_dict(weights)
        try:
            return self.context.predict(self.context.task.val)
        finally:
            strategy.load_state_dict(present)
