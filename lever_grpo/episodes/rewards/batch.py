"""The arguments that reward functions get for a batch of rollouts, laid out as TRL's are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class RewardBatch:
    """The keyword arguments of a call to a reward function, for the completions of whole groups."""

    columns: Mapping[str, Sequence[Any]]  # arguments with a value for each completion
    shared: Mapping[str, Any]  # arguments with one value for the whole call
    groups: Sequence[slice]  # each group's span in the columns
    locations: Sequence[str]  # each group's file and row, for error messages
    seeds: Sequence[int]  # of each group, for a function that draws random numbers
    environments: Sequence[Any] = ()  # each completion's `Instance`, if its episode had one

    @property
    def size(self) -> int:
        """The number of completions."""
        return self.groups[-1].stop

    def for_group(self, index: int) -> "RewardBatch":
        """Return the call with only one of its groups."""
        span, location = self.groups[index], self.locations[index]
        columns = {name: values[span] for name, values in self.columns.items()}
        whole = slice(0, span.stop - span.start)
        seeds, environments = [self.seeds[index]], self.environments[span]
        return RewardBatch(columns, self.shared, [whole], [location], seeds, environments)

    def with_completions(self, as_text: bool) -> "RewardBatch":
        """Return the call with each completion as text, or else as a list of messages."""
        convert = completion_text if as_text else completion_messages
        completions = list(map(convert, self.columns["completions"]))
        return replace(self, columns={**self.columns, "completions": completions})


def completion_text(completion: Any) -> str:
    """Return the text of a completion, or that of the last of its messages."""
    return completion if isinstance(completion, str) else str(completion[-1]["content"])


def completion_messages(completion: Any) -> list[Any]:
    """Return the messages of a completion. Plain text is one of the assistant's."""
    is_text = isinstance(completion, str)
    return [{"role": "assistant", "content": completion}] if is_text else list(completion)
