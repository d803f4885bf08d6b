"""Training, validation and test rows that share nothing, whatever order the files are in."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from lever_grpo.config.schema import Data
from lever_grpo.core.seeds import digest
from lever_grpo.data.rows import Row
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

_HELD_OUT_SHARE = {"test": 0.2, "val": 0.15}
_HASHED_AT_ONCE = 1000

R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Splits(Generic[R]):
    train: list[R]
    val: list[R]
    test: list[R]
    leaks: Sequence[str] = ()  # where the training rows are that were also held out, and dropped

    def __iter__(self) -> Iterator[R]:
        return itertools.chain(self.train, self.val, self.test)

    @cached_property
    def has_media(self) -> bool:
        return any(row.media for row in self)

    @property
    def fingerprint(self) -> str:
        return digest(*map(fingerprint, (self.train, self.val, self.test)))[:16]


def changed_since(settings: Data) -> UserError:
    return UserError(
        f"The run's test rows can't be split off {settings.train or 'the sample data'} again: the "
        "rows or data.max_test have changed. Name a file with data.test=."
    )


def fingerprint(rows: Sequence[Row]) -> str:
    """`digest` of the list of their contents, taken piece by piece to spare memory."""
    found = hashlib.sha256(b"[[")
    for start in range(0, len(rows), _HASHED_AT_ONCE):
        contents = [row.content for row in rows[start : start + _HASHED_AT_ONCE]]
        found.update(
            b", " * bool(start) + json.dumps(contents, check_circular=False)[1:-1].encode()
        )
    found.update(b"]]")
    return found.hexdigest()[:16]


def make_splits(
    train: list[R], val: list[R] | None, test: list[R] | None, settings: Data
) -> Splits[R]:
    deck = _Deck(train, settings.seed)
    leaks = deck.drop_copies(_places([*(val or []), *(test or [])], settings.seed)).tolist()
    held_out = {}
    for name, rows, most in (("test", test, settings.max_test), ("val", val, settings.max_val)):
        if rows is None:
            taken = np.concatenate([_hold_out(deck, x, name, most, settings) for x in deck.tasks()])
            dropped = deck.drop_copies(deck.places[taken])
            leaks += dropped[~np.isin(dropped, taken)].tolist()
            rows = [train[i] for i in taken]
            console.say(f"No data.{name}: holding out {len(rows)} training rows, by data.seed.")
        held_out[name] = subset(rows, name, most, settings.seed)
    if not len(deck.order):
        raise UserError(f"{settings.train}: no training rows are left beside the held-out ones.")
    kept = deck.deal("train", settings.max_train)
    return Splits(kept, held_out["val"], held_out["test"], [train[i].where for i in leaks])


def subset(rows: list[R], name: str, most: int | None, seed: int) -> list[R]:
    return _Deck(rows, seed).deal(name, most)


class _Deck(Generic[R]):
    """Rows, ordered by a hash of their content: a file sorted by class gives the same order.

    It works on their numbers, since each pass over a million shuffled objects takes long.
    """

    def __init__(self, rows: list[R], seed: int) -> None:
        self.rows = rows
        self.places = _places(rows, seed)
        self.order = np.argsort(self.places, kind="stable")  # of the rows that are left
        self._order_the_copies()
        codes = {task: code for code, task in enumerate(sorted({row.task for row in rows}))}
        self.task_codes = np.array([codes[row.task] for row in rows], dtype=int)
        self.has_family = np.array([bool(row.family) for row in rows], dtype=bool)

    def tasks(self) -> list[np.ndarray]:
        """The rows of each."""
        codes = self.task_codes[self.order]
        return [self.order[codes == code] for code in np.unique(codes)] or [self.order]

    def drop_copies(self, places: np.ndarray) -> np.ndarray:
        """Gives the rows that had one of these places."""
        own, copies = self.places[self.order], np.zeros(len(self.order), dtype=bool)
        for start, end in zip(
            own.searchsorted(places), own.searchsorted(places, "right"), strict=True
        ):
            copies[start:end] = True
        dropped, self.order = self.order[copies], self.order[~copies]
        return dropped

    def deal(self, name: str, most: int | None) -> list[R]:
        """Tasks take turns, so that a cap leaves room for each of them."""
        if most is not None and (count := len(self.order)) > most:
            console.say(f"Using {most} of {count} {name} rows (data.max_{name}=null uses all).")
        tasks = self.tasks()
        turns = np.concatenate([np.arange(len(own)) for own in tasks])
        dealt = np.concatenate(tasks)[np.argsort(turns, kind="stable")]
        return [self.rows[i] for i in dealt[:most].tolist()]

    def _order_the_copies(self) -> None:
        """Rows of one input share a place. The rest of their content decides among them."""
        own, rows = self.places[self.order], self.rows
        tied = np.flatnonzero(own[1:] == own[:-1])
        tied = np.union1d(tied, tied + 1)
        self.order[tied] = sorted(
            self.order[tied].tolist(),
            key=lambda i: (bytes(self.places[i]), rows[i].input, str(rows[i].content)),
        )


def _places(rows: Sequence[Row], seed: int) -> np.ndarray:
    """Each row's `digest(seed, key)`, without the cost of a JSON encoder for each."""
    found = (hashlib.sha256(f'[{seed}, "{row.key}"]'.encode()).digest() for row in rows)
    return np.fromiter(found, dtype="S32", count=len(rows))


def _hold_out(
    deck: _Deck[R], task: np.ndarray, name: str, most: int | None, settings: Data
) -> np.ndarray:
    related = task[deck.has_family[task]]
    if not len(related):
        return task[: held_out_size(name, len(task), most, settings.train)]
    own = [deck.rows[i].family for i in related]
    families = sorted(set(own), key=lambda one: digest(settings.seed, one))
    chosen = set(families[: held_out_size(name, len(families), None, settings.train)])
    return related[[family in chosen for family in own]]


def held_out_size(name: str, available: int, most: int | None, source: object) -> int:
    if available < 2:
        raise UserError(f"{source}: too few rows are left to hold any out as data.{name}.")
    return min(max(round(available * _HELD_OUT_SHARE[name]), 1), most or available)
