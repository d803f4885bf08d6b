"""A row of a user's file, and what happens to one that can't be used."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lever_grpo import console
from lever_grpo.errors import UserError


@dataclass(frozen=True)
class Record:
    where: str  # the file and the row, for messages
    fields: Mapping[str, Any]


class BadRows:
    """Stops at the first bad row or, if the user asked, counts them all."""

    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self.problems: list[str] = []

    def add(self, problem: object) -> None:
        if not self.skip:
            raise UserError(f"{problem} To leave such rows out, set data.skip_bad_rows=true.")
        self.problems.append(str(problem))

    def report(self) -> None:
        if self.problems:
            console.warn(f"Skipped {len(self.problems)} bad rows. The first: {self.problems[0]}")
        self.problems = []


def column_key(name: object) -> str:
    """Headers match whatever their case and the spaces around them."""
    return str(name).strip().casefold()
