"""The rewards and the environment that benchmarks name. For a quick worker, it has no library."""

import random
import time
from typing import Any


def random_reward(completions: list[Any], **_: object) -> list[float]:
    """Reward each completion at random, so that no group is tied."""
    return [random.random() for _ in completions]


def states_the_answer(completions: list[Any], answer: list[str]) -> list[float]:
    """Give 1 to each reply that holds the last word of its row's answer."""
    pairs = zip(completions, answer, strict=True)
    return [float(truth.split()[-1] in reply[0]["content"]) for reply, truth in pairs]


class SlowGame:
    """Three turns, each of which is answered after up to two seconds."""

    def reset(self) -> str:
        """Begin an episode."""
        self.delays: list[float] = []
        return "Go."

    def on_reply(self, messages: list[Any]) -> str | None:
        """Wait, and end the episode after the third reply."""
        self.delays.append(random.uniform(0, 2))
        time.sleep(self.delays[-1])
        return None if len(self.delays) == 3 else "Go on."

    def get_reward(self) -> float:
        """Return the seconds that the episode has waited."""
        return sum(self.delays)
