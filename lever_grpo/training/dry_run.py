"""A dry run: a little of each phase of a run, checked by the doctor and timed."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from pytorch_lightning import Callback

from lever_grpo.diagnostics.doctor import BATCH_CHECKS, Doctor
from lever_grpo.runs.checkpoint_metric import checkpoint_score
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import console, ranks
from lever_grpo.training.curriculum import measures_first
from lever_grpo.training.data import StageData
from lever_grpo.training.grpo import GRPOModule
from lever_grpo.training.module import StageModule
from lever_grpo.training.plan import Plan
from lever_grpo.training.trainer import StageTrainer

_MAX_COLLECTED_GROUPS, _MAX_SFT_TARGETS, _MAX_EVALUATED = 160, 16, 32
_MIN_STEPS, _MAX_STEPS, _ENOUGH_SECONDS = 2, 12, 15.0


class DryRun:
    """Tries each phase briefly. `seconds` then holds what each would take in the whole run."""

    def __init__(self, context: RunContext, doctor: Doctor, loading_seconds: float) -> None:
        self.context, self.config, self.task = context, context.config, context.task
        self.doctor = doctor
        self.seconds = {"loading": loading_seconds}

    def run(self, stages: Sequence[StageModule]) -> None:
        """Run the checks, a small evaluation and a few steps of each stage."""
        task, uses_rewards = self.task, self.config.weighs_stored_groups
        self.seconds["checks"] = _seconds_of(self.doctor.preflight)
        task.limit_stored_groups(_MAX_COLLECTED_GROUPS if uses_rewards else _MAX_SFT_TARGETS)
        if uses_rewards or any(module.stage == "pretrain" for module in stages):
            self.seconds["collecting"] = _seconds_of(task.stored_groups) / task.stored_share
        self.doctor.check_stored_groups()
        per_example = self._time_evaluation()
        evaluations_at_start = 1 + len(task.baselines()) * task.baselines_are_costly
        evaluated = evaluations_at_start * (len(task.val) + len(task.test))
        for module in stages:
            steps = self._time_stage(module)
            evaluated += len(task.test) + math.ceil(steps / module.eval_every) * len(task.val)
            if module.stage == "pretrain" and self.config.grpo.samples_online:
                self.doctor.online_checks = BATCH_CHECKS
                console.say(
                    f"GRPO's real samples would follow all of {module.title}, so their rewards and "
                    "lengths are not judged here. Training checks them."
                )
        self.seconds["evaluating"] = per_example * evaluated

    def _time_evaluation(self) -> float:
        """Evaluate a few validation examples, and return the seconds for each."""
        examples, began = self.task.val[:_MAX_EVALUATED], time.monotonic()
        predictions = self.context.predict(examples)
        checkpoint_score(self.config, self.task.summarise(predictions))
        self.doctor.record_start(predictions)
        return (time.monotonic() - began) / len(examples)

    def _time_curriculum(self, module: GRPOModule) -> None:
        """Time one batch, in place of sampling a group for every training example."""
        if measures_first(self.config.curriculum):
            train, module.success_rates = self.task.train, [0.0] * len(self.task.train)
            batch = train[: self.config.grpo.prompts_per_step]
            seconds = _seconds_of(lambda: module.collector.sample_groups(batch, "rehearsal"))
            self.seconds["curriculum"] = seconds * len(train) / len(batch)

    def _time_stage(self, module: StageModule) -> int:
        """Time a few offline and online steps, and return how many the real stage would make."""
        if isinstance(module, GRPOModule) and self.config.grpo.mode == "online":
            self._time_curriculum(module)
        module.prepare(None)
        repeats = module.data.repeats
        steps_ahead = self.config.sampler.max_staleness * isinstance(module, GRPOModule)
        self.doctor.begin_stage(0, module.peak_lr, module.reference)
        self.seconds[module.title] = total = 0.0
        for part in module.data.plan.parts:
            steps: float = len(part) * repeats
            if not part.online:  # a dry run has fewer stored groups, and so shorter epochs
                steps = min(steps / self.task.stored_share, module.max_steps or math.inf)
            module.data = StageData(Plan([part]), val=(), repeats=repeats)
            module.steps_done = 0
            console.say(f"Trying a few steps of {module.title}.")
            timer = _StepTimer(self.doctor)
            StageTrainer(module, [timer]).fit_stage()
            self.seconds[module.title] += steps * timer.seconds_of_a_step(
                part.online * steps_ahead, repeats
            )
            total += steps
        return round(total)


@dataclass(eq=False)
class _StepTimer(Callback):
    """Ends the stage once it has been timed, unless the doctor needs more steps to decide."""

    doctor: Doctor
    times: list[float] = field(default_factory=list)
    sampling_times: list[float] = field(default_factory=list)

    def seconds_of_a_step(self, steps_ahead: int, repeats: int) -> float:
        """Return a usual step's time. Sampling ahead is uneven, so it is spread over its steps."""
        if not steps_ahead:
            return median(self.times[1:] or self.times)
        rest = [total - x for total, x in zip(self.times, self.sampling_times, strict=True)]
        # The first round begins all the batches ahead, so it stands for the rounds of that many.
        served = max(len(self.times), (1 + steps_ahead) * repeats)
        return median(rest[1:] or rest) + sum(self.sampling_times) / served

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        for step in outputs["steps"]:
            self.times.append(step.metrics["time/step"])
            self.sampling_times.append(step.metrics.get("time/sample", 0.0))
            self.doctor.after_step(step, is_last=False)
        steps, seconds = len(self.times), sum(self.times)
        enough = steps >= _MAX_STEPS or (steps >= _MIN_STEPS and seconds > _ENOUGH_SECONDS)
        may_stop = not (module.is_mid_batch or self.doctor.needs_more_steps)
        trainer.should_stop = ranks.on_rank_zero(lambda: enough) and may_stop


def _seconds_of(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began
