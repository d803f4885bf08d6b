"""Raw rows of a user's file, finding their columns, and handling those that can't be used."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from lever_grpo.data.tables.formats import unzipped
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

Item = TypeVar("Item")


class MissingColumn(ValueError):
    """The error for a record that lacks a column that is needed."""


@dataclass(slots=True)
class Record:
    """One row of a user's file, with its fields as written and its location."""

    where: str  # the file and the row, for messages
    fields: Mapping[str, Any]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by label column
    file: Path = Path()
    is_padded: bool = False  # whether Arrow has given each object all the others' fields, as nulls

    def column(
        self, named: str | None, usual: Sequence[str], role: str, required: bool = True
    ) -> str:
        """Return the name of the field that the user named, or else the first with a usual name.

        If there is none, raise MissingColumn for this `role`, or return "" if it is not `required`.
        """
        matches = find_columns(tuple(self.fields), tuple(wanted_names(named, usual)))
        if required and not matches:
            raise missing_column(self.fields, named, usual, role)
        return matches[0] if matches else ""

    def respelled(self, names: Collection[str]) -> "Record":
        """Return a copy whose fields are spelled exactly as the `names` that they match.

        For example, `Right Answer` becomes `right_answer`.
        """
        fields = {}
        for name, value in self.fields.items():
            spelling = "_".join(column_key(name).split())
            fields[spelling if spelling in names and spelling not in self.fields else name] = value
        return replace(self, fields=fields)

    def texts(self, *names: str) -> list[str]:
        """Return the named fields as stripped text. Raise ValueError if one is missing or empty.

        A number counts as text, since spreadsheets make one of an answer such as 1994.
        """
        for name in names:
            if name not in self.fields:
                raise MissingColumn(f"{name} is missing. It has: {format_names(self.fields)}")
            value = self.fields[name]
            if type(value) not in (str, int, float) or value != value or not str(value).strip():
                raise ValueError(f"{name} is empty or is not text")
        return [str(self.fields[name]).strip() for name in names]

    def task(self, column: str | None) -> str:
        """Return the name of the record's task, from `column`, or "main" if that is None.

        The column `file`, unless the record has such a field, stands for its file's name.
        """
        if column == "file" and not self.column(column, (), "task", required=False):
            return unzipped(self.file).stem
        return str(self.fields[self.column(column, (), "task")]).strip() if column else "main"

    def folder(self, media_root: str | None) -> Path:
        """Return the folder that the record's media paths are relative to."""
        return Path(media_root).expanduser() if media_root else self.file.parent


class BadRows:
    """A handler of unusable rows, which stops at the first or, with `skip`, counts them all."""

    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self.problems: list[str] = []

    def add(self, problem: object) -> None:
        """Note a bad row's problem, or raise it as a UserError unless bad rows are skipped."""
        if not self.skip:
            raise UserError(f"{problem} To leave such rows out, set data.skip_bad_rows=true.")
        self.problems.append(str(problem))

    def convert(
        self, records: Iterable[Record], make: Callable[[Record], Item], source: object
    ) -> list[Item]:
        """Convert each record with `make`, and return the results of those that are not bad.

        `make` raises ValueError, with the cause, for a bad row. If no row is left, this raises a
        UserError that names `source`.
        """
        rows: list[Item] = []
        for record in records:
            try:
                rows.append(make(record))
            except ValueError as error:
                if isinstance(error, MissingColumn) and not rows and not self.skip:
                    raise UserError(f"{record.where}: {error}.") from None  # skipping won't help
                self.add(f"{record.where}: {error}.")
            except MemoryError:
                raise UserError(f"{record.where}: there is not enough memory for it.") from None
        self.report()
        if not rows:
            raise UserError(f"{source}: none of its rows can be used.")
        return rows

    def report(self) -> None:
        """Warn of the rows that were skipped since the last report, if any."""
        if self.problems:
            console.warn(f"Skipped {len(self.problems)} bad rows. The first: {self.problems[0]}")
        self.problems = []


def locate_rows(source: object, rows: Iterable[Item]) -> Iterator[tuple[str, Item]]:
    """Pair each row with its location for messages, such as "a.json, row 3"."""
    name = str(source)
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def column_key(name: object) -> str:
    """Return a column's name without case or surrounding spaces, which is how names are matched."""
    return str(name).strip().casefold()


@lru_cache(maxsize=256)  # the rows of a file have the same fields
def find_columns(fields: tuple[str, ...], wanted: tuple[str, ...]) -> list[str]:
    """Return the fields that have the `wanted` keys, in the order of those keys."""
    by_key = {column_key(name): name for name in fields}
    return [by_key[key] for key in wanted if key in by_key]


def missing_column(
    fields: Iterable[str], named: str | None, usual: Sequence[str], role: str
) -> MissingColumn:
    """Build the error for a missing column, which lists the names sought and those present."""
    return MissingColumn(
        f"there is no {role} column named {' or '.join(wanted_names(named, usual))}. "
        f"It has: {format_names(fields)}. Name one with data.{role}_column=NAME"
    )


def format_names(fields: Iterable[str]) -> str:
    """Join the first 30 field names, each cut to 40 characters, for a message."""
    return ", ".join([str(name)[:40] for name in fields][:30])


def wanted_names(named: str | None, usual: Sequence[str]) -> Sequence[str]:
    """Return the column keys to look for: the one that the user named, or else the usual ones."""
    return [column_key(named)] if named else usual
