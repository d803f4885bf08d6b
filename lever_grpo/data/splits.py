"""Training, validation and test rows that share nothing, whatever order the files are in."""

from collections.abc import Sequence
from dataclasses import dataclass

from lever_grpo import console
from lever_grpo.config.schema import Data
from lever_grpo.data.labelled import Row
from lever_grpo.errors import UserError
from lever_grpo.seeds import digest

_HELD_OUT_SHARE = {"test": 0.2, "val": 0.15}


@dataclass(frozen=True)
class Splits:
    train: list[Row]
    val: list[Row]
    test: list[Row]

    @property
    def fingerprint(self) -> str:
        return digest(*map(fingerprint, (self.train, self.val, self.test)))[:16]


def fingerprint(rows: Sequence[Row]) -> str:
    return digest([(row.input, row.answers, row.task) for row in rows])[:16]


def make_splits(
    train: list[Row], val: list[Row] | None, test: list[Row] | None, settings: Data
) -> Splits:
    train = _without([*(val or []), *(test or [])], shuffled(train, settings.seed))
    held_out = {}
    for name, rows, most in (("test", test, settings.max_test), ("val", val, settings.max_val)):
        if rows is None:
            count = held_out_size(name, len(train), most, settings.train)
            rows, train = train[:count], _without(train[:count], train[count:])
            console.say(f"No data.{name}: holding out {count} training rows (data.seed decides).")
        held_out[name] = subset(rows, name, most, settings.seed)
    return Splits(subset(train, "train", settings.max_train, settings.seed), **held_out)


def held_out_size(name: str, available: int, most: int | None, source: object) -> int:
    if available < 2:
        raise UserError(f"{source}: too few rows are left to hold any out as data.{name}.")
    return min(max(round(available * _HELD_OUT_SHARE[name]), 1), most or available)


def subset(rows: list[Row], name: str, most: int | None, seed: int) -> list[Row]:
    if most is not None and len(rows) > most:
        console.say(f"Using {most} of {len(rows)} {name} rows (data.max_{name}=null uses all).")
    return shuffled(rows, seed)[:most]


def shuffled(rows: list[Row], seed: int) -> list[Row]:
    """Ordered by a hash of the content, so a file sorted by class gives the same order."""
    return sorted(rows, key=lambda row: (digest(seed, row.key), row.input, row.answers))


def _without(held_out: list[Row], train: list[Row]) -> list[Row]:
    keys = {row.key for row in held_out}
    if leaked := [row for row in train if row.key in keys]:
        console.warn(
            f"Dropped {len(leaked)} training rows that also occur in validation or test data. "
            f"One is {leaked[0].where}."
        )
    return [row for row in train if row.key not in keys]
