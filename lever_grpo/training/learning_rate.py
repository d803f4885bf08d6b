"""GRPO's learning rate at each step, also after a finished run has been given more steps."""

import math
from dataclasses import dataclass

from lever_grpo.algorithm import lr_factor
from lever_grpo.config.algorithm import Schedule
from lever_grpo.runtime import console


@dataclass
class LearningRate:
    """A schedule that rises to `peak`, and may decay until `total_steps`."""

    settings: Schedule
    peak: float
    total_steps: int
    decay_from: tuple[int, float] | None = None  # a step and its rate, once the run is extended

    def at(self, step: int) -> float:
        """Return the rate of the optimiser step that follows this many."""
        shape, floor = self.settings.name, self.settings.floor
        if self.decay_from is None:
            warmup = self.settings.warmup_steps
            return self.peak * lr_factor(step, self.total_steps, shape, warmup, floor)
        first, rate = self.decay_from
        floor *= self.peak / rate
        return rate * lr_factor(step - first, self.total_steps - first, shape, floor=floor)

    def resume(self, steps_done: int, latest: float | None) -> None:
        """Decay on from the `latest` rate if the length has changed, and say what is to come."""
        step = steps_done - 1
        may_continue = self.settings.on_extension == "continue"
        has_warmed_up = step >= self.settings.warmup_steps
        if latest and may_continue and has_warmed_up and not math.isclose(latest, self.at(step)):
            self.decay_from = step, latest
        first = self.at(steps_done)
        last = self.at(self.total_steps - 1)
        if first == last and latest in (None, first):
            return
        before = f"was {latest:.3g} at step {steps_done}. It " if latest else ""
        console.say(
            f"The learning rate {before}is {first:.3g} at step {steps_done + 1}, and under "
            f"lr={self.settings.name} is {last:.3g} at step {self.total_steps}."
        )
