"""The tool-use task: look up a number about a person, with whichever of three tools has it.

The numbers are drawn anew for each episode, so only a tool's result can give the answer. SFT's
demonstrations call a tool at random, so GRPO has to find which one suits which question.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lever_grpo.core.seeds import derive_seed, random_split
from lever_grpo.data.chat.conversations import user_turn
from lever_grpo.episodes.rewards.combined import InThought, strip_thinking
from lever_grpo.rendering.chat_template import calling
from lever_grpo.tasks import custom
from lever_grpo.tasks.grading import answer_key

_QUESTIONS = {
    "age": ("How old is {}?", "What is the age of {}?", "Tell me how old {} is."),
    "weight": ("How heavy is {}?", "What is the weight of {}?", "Tell me what {} weighs."),
    "room": ("Which room is {} in?", "What is the room of {}?", "Tell me where {} stays."),
}
_NUMBERS = range(10, 100)
_NAMES = """
    Aaron Ada Adam Alan Alice Amy Anna Arthur Ben Beth Bob Bruce Carl Carol Clara Colin Dan David
    Diana Donna Edgar Ella Emma Eric Eva Felix Fiona Frank Fred Gary George Grace Hannah Harry Helen
    Henry Hugo Ian Ida Iris Ivan Jack Jane Joe Julia Karen Kate Kevin Laura Leo Lily Lisa Lucy Luke
    Maria Mark Mary Max Mia Nancy Neil Nina Noah Nora Olga Oscar Paul Peter Rita Rose Ruth Sam Sara
    Simon Tina Tom Vera Victor Walter Zoe
"""


class Records:
    """An environment with a tool for each of three kinds of fact."""

    def reset(self, person: str, fact: str, seed: int) -> None:
        """Draw the person's numbers. `fact` is the kind that the question asks for."""
        self._person, self._numbers = person, _draw_numbers(seed)
        self.answer = self._numbers[fact]

    def age(self, name: str) -> int:
        """Look up a person's age.

        Args:
            name: Who to look up.
        """
        return self._look_up("age", name)

    def weight(self, name: str) -> int:
        """Look up a person's weight.

        Args:
            name: Who to look up.
        """
        return self._look_up("weight", name)

    def room(self, name: str) -> int:
        """Look up a person's room.

        Args:
            name: Who to look up.
        """
        return self._look_up("room", name)

    def _look_up(self, fact: str, name: str) -> int:
        if name != self._person:
            raise LookupError(f"there is no record of {name}")
        return self._numbers[fact]


class ShuffledRecords(Records):
    """A control, whose tools give another episode's numbers. No policy can beat chance in it."""

    def reset(self, person: str, fact: str, seed: int) -> None:
        super().reset(person, fact, seed)
        self._numbers = _draw_numbers(derive_seed(seed, "another episode"))


def right_number(
    completions: Sequence[Any], environments: Sequence[Records], in_thought: InThought = None
) -> list[float]:
    """Give 1 to each episode whose last reply is the number that was asked for, and else 0."""
    pairs = zip(strip_thinking(completions, in_thought), environments, strict=True)
    return [float(answer_key(reply) == records.answer) for reply, records in pairs]


def make_sample_data(seed: int) -> dict[str, list[dict[str, Any]]]:
    """Generate questions, with other people in each split."""
    rng = random.Random(derive_seed(seed, "demonstrations"))
    people = random_split(_NAMES.split(), {"train": 48, "val": 7, "test": 22}, seed)
    return {
        split: [
            {
                "prompt": user_turn(question.format(person)),
                "completion": _demonstration(person, rng),
                "person": person,
                "fact": fact,
            }
            for person, fact in itertools.product(names, _QUESTIONS)
            for question in _QUESTIONS[fact]
        ]
        for split, names in people.items()
    }


def _demonstration(person: str, rng: random.Random) -> list[Any]:
    """Return messages that show the form of an episode: call any tool, and repeat its number."""
    tool, number = rng.choice([*_QUESTIONS]), str(rng.choice(_NUMBERS))
    result = {"role": "tool", "name": tool, "content": number}
    return [calling(tool, {"name": person}), result, {"role": "assistant", "content": number}]


def _draw_numbers(seed: int) -> dict[str, int]:
    numbers = random.Random(seed).sample(_NUMBERS, len(_QUESTIONS))
    return dict(zip(_QUESTIONS, numbers, strict=True))


SPEC = replace(custom.SPEC, sample_data=make_sample_data, rewards={"right_number": right_number})
