"""A row of a user's file, and what happens to one that can't be used."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from lever_grpo.errors import UserError
from lever_grpo.runtime import console

Item = TypeVar("Item")


class MissingColumn(ValueError):
    pass


@dataclass(slots=True)
class Record:
    where: str  # the file and the row, for messages
    fields: Mapping[str, Any]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of numbered labels
    file: Path = Path()

    def column(
        self, given: str | None, usual: Sequence[str], role: str, required: bool = True
    ) -> str:
        """The field that the user named, or the first with a usual name; "" if it may be absent."""
        found = find_columns(tuple(self.fields), given, tuple(usual))
        if required and not found:
            raise missing_column(self.fields, given, usual, role)
        return found[0] if found else ""

    def respelled(self, names: Collection[str]) -> "Record":
        """With these fields under these very names: `Right Answer` becomes `right_answer`."""
        fields = {}
        for name, value in self.fields.items():
            plain = "_".join(column_key(name).split())
            fields[plain if plain in names and plain not in self.fields else name] = value
        return replace(self, fields=fields)

    def texts(self, *names: str) -> list[str]:
        """A number counts, since spreadsheets make one of an answer such as 1994."""
        for name in names:
            if name not in self.fields:
                raise MissingColumn(f"{name} is missing. It has: {listed(self.fields)}")
            value = self.fields[name]
            if type(value) not in (str, int, float) or value != value or not str(value).strip():
                raise ValueError(f"{name} is empty or is not text")
        return [str(self.fields[name]).strip() for name in names]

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
        if self.problems:
            console.warn(f"Skipped {len(self.problems)} bad rows. The first: {self.problems[0]}")
        self.problems = []


def numbered(source: object, rows: Iterable[Item]) -> Iterator[tuple[str, Item]]:
    """Each with where it is."""
    name = str(source)
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def column_key(name: object) -> str:
    """Headers match whatever their case and the spaces around them."""
    return str(name).strip().casefold()


@lru_cache(maxsize=256)  # the rows of a file have the same fields
def find_columns(fields: tuple[str, ...], given: str | None, usual: tuple[str, ...]) -> list[str]:
    """The field that the user named, or else those with usual names, the likeliest first."""
    own = {column_key(name): name for name in fields}
    return [own[name] for name in wanted_names(given, usual) if name in own]


def missing_column(
    fields: Iterable[str], given: str | None, usual: Sequence[str], role: str
) -> MissingColumn:
    return MissingColumn(
        f"there is no {role} column named {' or '.join(wanted_names(given, usual))}. "
        f"It has: {listed(fields)}. Name one with data.{role}_column=NAME"
    )


def listed(fields: Iterable[str]) -> str:
    return ", ".join([str(name)[:40] for name in fields][:30])


def wanted_names(given: str | None, usual: Sequence[str]) -> Sequence[str]:
    return [column_key(given)] if given else usual
