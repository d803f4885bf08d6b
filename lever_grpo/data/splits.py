"""Training, validation and test rows that share nothing, whatever order the files are in."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from lever_grpo import console
from lever_grpo.config.schema import Data
from lever_grpo.data.labelled import Row
from lever_grpo.errors import UserError
from lever_grpo.seeds import digest

_HELD_OUT_SHARE = {"test": 0.2, "val": 0.15}


R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Splits(Generic[R]):
    train: list[R]
    val: list[R]
    test: list[R]
    leaks: Sequence[str] = ()  # where the training rows are that were also held out, and dropped

    @property
    def fingerprint(self) -> str:
        return digest(*map(fingerprint, (self.train, self.val, self.test)))[:16]


def changed_since(settings: Data) -> UserError:
    return UserError(
        f"The run's test rows can't be split off {settings.train or 'the sample data'} again: the "
        "rows or data.max_test have changed. Name a file with data.test=."
    )


def fingerprint(rows: Sequence[Row]) -> str:
    return digest([row.content for row in rows])[:16]


def make_splits(
    train: list[R], val: list[R] | None, test: list[R] | None, settings: Data
) -> Splits[R]:
    train, leaks = _without([*(val or []), *(test or [])], shuffled(train, settings.seed))
    held_out = {}
    for name, rows, most in (("test", test, settings.max_test), ("val", val, settings.max_val)):
        if rows is None:
            rows = [row for own in _by_task(train) for row in _hold_out(own, name, most, settings)]
            taken = set(map(id, rows))
            train, twins = _without(rows, [row for row in train if id(row) not in taken])
            leaks += twins
            console.say(f"No data.{name}: holding out {len(rows)} training rows, by data.seed.")
        held_out[name] = subset(rows, name, most, settings.seed)
    if not train:
        raise UserError(f"{settings.train}: no training rows are left beside the held-out ones.")
    train = subset(train, "train", settings.max_train, settings.seed)
    return Splits(train, held_out["val"], held_out["test"], leaks)


def _hold_out(rows: list[R], name: str, most: int | None, settings: Data) -> list[R]:
    """From one task's shuffled rows."""
    families = sorted(
        {row.family for row in rows} - {""}, key=lambda one: digest(settings.seed, one)
    )
    if not families:
        return rows[: held_out_size(name, len(rows), most, settings.train)]
    chosen = set(families[: held_out_size(name, len(families), None, settings.train)])
    return [row for row in rows if row.family in chosen]


def held_out_size(name: str, available: int, most: int | None, source: object) -> int:
    if available < 2:
        raise UserError(f"{source}: too few rows are left to hold any out as data.{name}.")
    return min(max(round(available * _HELD_OUT_SHARE[name]), 1), most or available)


def subset(rows: list[R], name: str, most: int | None, seed: int) -> list[R]:
    """Tasks take turns, so that a cap leaves room for each of them."""
    if most is not None and len(rows) > most:
        console.say(f"Using {most} of {len(rows)} {name} rows (data.max_{name}=null uses all).")
    turns = itertools.zip_longest(*_by_task(shuffled(rows, seed)))
    return [row for turn in turns for row in turn if row is not None][:most]


def shuffled(rows: list[R], seed: int) -> list[R]:
    """Ordered by a hash of the content, so a file sorted by class gives the same order."""
    return sorted(rows, key=lambda row: (digest(seed, row.key), row.input, str(row.content)))


def _by_task(rows: list[R]) -> list[list[R]]:
    tasks = sorted({row.task for row in rows})
    return [[row for row in rows if row.task == task] for task in tasks] or [[]]


def _without(held_out: list[R], train: list[R]) -> tuple[list[R], list[str]]:
    """And where the dropped rows are."""
    keys = {row.key for row in held_out}
    dropped = [row.where for row in train if row.key in keys]
    return [row for row in train if row.key not in keys], dropped
