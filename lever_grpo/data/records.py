"""A row of a user's file, and what happens to one that can't be used."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from lever_grpo import console
from lever_grpo.errors import UserError

Item = TypeVar("Item")


@dataclass(frozen=True)
class Record:
    where: str  # the file and the row, for messages
    fields: Mapping[str, Any]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of numbered labels
    file: Path = Path()

    def column(
        self, given: str | None, usual: Sequence[str], role: str, required: bool = True
    ) -> str:
        """The field that the user named, or the first with a usual name; "" if it may be absent."""
        names = [column_key(given)] if given else usual
        own = {column_key(name): name for name in self.fields}
        found = next((own[name] for name in names if name in own), "")
        if required and not found:
            raise ValueError(missing_column(role, names, self.fields))
        return found

    def texts(self, *names: str) -> list[str]:
        for name in names:
            if not isinstance(self.fields.get(name), str) or not self.fields[name].strip():
                raise ValueError(f"{name} is missing or is not text")
        return [self.fields[name].strip() for name in names]

    def task(self, column: str | None) -> str:
        if column == "file" and not self.column(column, (), "task", required=False):
            return self.file.stem
        return str(self.fields[self.column(column, (), "task")]).strip() if column else "main"

    def folder(self, media_root: str | None) -> Path:
        """What its media paths are relative to."""
        return Path(media_root).expanduser() if media_root else self.file.parent


class BadRows:
    """Stops at the first bad row or, if the user asked, counts them all."""

    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self.problems: list[str] = []

    def add(self, problem: object) -> None:
        if not self.skip:
            raise UserError(f"{problem} To leave such rows out, set data.skip_bad_rows=true.")
        self.problems.append(str(problem))

    def convert(
        self, records: Iterable[Record], make: Callable[[Record], Item], source: object
    ) -> list[Item]:
        """`make` raises ValueError, with the cause, for a record that is a bad row."""
        rows = []
        for record in records:
            try:
                rows.append(make(record))
            except ValueError as error:
                self.add(f"{record.where}: {error}.")
        self.report()
        if not rows:
            raise UserError(f"{source}: none of its rows can be used.")
        return rows

    def report(self) -> None:
        if self.problems:
            console.warn(f"Skipped {len(self.problems)} bad rows. The first: {self.problems[0]}")
        self.problems = []


def column_key(name: object) -> str:
    """Headers match whatever their case and the spaces around them."""
    return str(name).strip().casefold()


def missing_column(role: str, names: Sequence[str], found: Iterable[str]) -> str:
    listed = ", ".join([name[:40] for name in found][:30])
    return (
        f"there is no {role} column named {' or '.join(names)}. "
        f"It has: {listed}. Name one with data.{role}_column=NAME"
    )
