"""Splitting rows into training, validation and test sets, whatever order the files are in."""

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
    """Training, validation and test rows. No training row's input is among the held-out ones."""

    train: list[R]
    val: list[R]
    test: list[R]
    leaks: Sequence[str] = ()  # the locations of training rows dropped for also being held out

    def __iter__(self) -> Iterator[R]:
        return itertools.chain(self.train, self.val, self.test)

    @cached_property
    def has_media(self) -> bool:
        """Whether any row has an image or a video."""
        return any(row.media for row in self)

    @property
    def fingerprint(self) -> str:
        """A hash of the content and order of all three splits."""
        return digest(*map(fingerprint, (self.train, self.val, self.test)))[:16]


def data_changed_error(settings: Data) -> UserError:
    """Build the error for a finished run whose test rows can't be split off its data again."""
    return UserError(
        f"The run's test rows can't be split off {settings.train or 'the sample data'} again: the "
        "rows or data.max_test have changed. Name a file with data.test=."
    )


def fingerprint(rows: Sequence[Row]) -> str:
    """Return a hash of the rows' content and order.

    It equals `digest` of the list of their contents, but is taken piece by piece to spare memory.
    """
    hasher = hashlib.sha256(b"[[")
    for start in range(0, len(rows), _HASHED_AT_ONCE):
        contents = [row.content for row in rows[start : start + _HASHED_AT_ONCE]]
        items = json.dumps(contents, check_circular=False)[1:-1]
        hasher.update(b", " * bool(start) + items.encode())
    hasher.update(b"]]")
    return hasher.hexdigest()[:16]


class ShuffledRows(Generic[R]):
    """Rows ordered by a hash of their input, so a file sorted by class gives the same order.

    It works on their indices, since each pass over a million shuffled objects takes long.
    """

    def __init__(self, rows: list[R], seed: int) -> None:
        self.rows = rows
        self.hashes = _hash_inputs(rows, seed)
        self.order = np.argsort(self.hashes, kind="stable")  # indices of the remaining rows
        self._break_ties()
        codes = {task: code for code, task in enumerate(sorted({row.task for row in rows}))}
        self.task_codes = np.array([codes[row.task] for row in rows], dtype=int)
        self.has_family = np.array([bool(row.family) for row in rows], dtype=bool)

    def questions(self) -> np.ndarray:
        """Return the index of one remaining row for each question."""
        if not len(self.order):
            return self.order
        ordered = self.hashes[self.order]
        return self.order[np.append(True, ordered[1:] != ordered[:-1])]

    def by_task(self, indices: np.ndarray) -> list[np.ndarray]:
        """Divide indices of rows into one array for each task."""
        codes = self.task_codes[indices]
        return [indices[codes == code] for code in np.unique(codes)] or [indices]

    def drop(self, hashes: np.ndarray) -> np.ndarray:
        """Remove the rows that have one of these hashes, and return their indices."""
        ordered, matches = self.hashes[self.order], np.zeros(len(self.order), dtype=bool)
        starts, ends = ordered.searchsorted(hashes), ordered.searchsorted(hashes, "right")
        for start, end in zip(starts, ends, strict=True):
            matches[start:end] = True
        dropped, self.order = self.order[matches], self.order[~matches]
        return dropped

    def take(self, split: str, limit: int | None) -> list[R]:
        """Return the rows of the first `limit` questions. Only training keeps their repeats.

        Evaluation is greedy, so a repeat there would narrow the intervals and add no evidence.
        """
        questions = self.questions()
        count, has_repeats = len(questions), len(questions) < len(self.order)
        if has_repeats:
            kept = "Training keeps the repeats" if split == "train" else "Each is evaluated once"
            console.say(f"The {len(self.order):,} {split} rows hold {count:,} questions. {kept}.")
        if limit is not None and count > limit:
            unit = "questions" if has_repeats else "rows"
            console.say(
                f"Using {limit} of {count} {split} {unit} (data.max_{split}=null uses all)."
            )
        chosen = self.in_turns(questions)[:limit]
        if split == "train" and has_repeats:
            chosen = self.in_turns(
                self.order[np.isin(self.hashes[self.order], self.hashes[chosen])]
            )
        return [self.rows[i] for i in chosen.tolist()]

    def hold_out(self, task: np.ndarray, split: str, limit: int | None, data: Data) -> np.ndarray:
        """Return those of one task's row indices that go to a split. Families stay together."""
        related = task[self.has_family[task]]
        if not len(related):
            return task[: held_out_size(split, len(task), limit, data.train)]
        families = [self.rows[i].family for i in related]
        shuffled = sorted(set(families), key=lambda family: digest(data.seed, family))
        chosen = set(shuffled[: held_out_size(split, len(shuffled), None, data.train)])
        return related[[family in chosen for family in families]]

    def in_turns(self, indices: np.ndarray) -> np.ndarray:
        """Reorder indices of rows so that tasks take turns, and a cap leaves room for each."""
        tasks = self.by_task(indices)
        turns = np.concatenate([np.arange(len(task)) for task in tasks])
        return np.concatenate(tasks)[np.argsort(turns, kind="stable")]

    def _break_ties(self) -> None:
        """Order the rows that share an input, and so a hash, by the rest of their content."""
        ordered, rows = self.hashes[self.order], self.rows
        tied = np.flatnonzero(ordered[1:] == ordered[:-1])
        tied = np.union1d(tied, tied + 1)
        self.order[tied] = sorted(
            self.order[tied].tolist(),
            key=lambda i: (bytes(self.hashes[i]), rows[i].input, str(rows[i].content)),
        )


def make_splits(
    train: list[R],
    val: list[R] | None,
    test: list[R] | None,
    settings: Data,
    shuffled: type[ShuffledRows[R]] = ShuffledRows,
) -> Splits[R]:
    """Shuffle and cap the splits, holding out training rows for `val` or `test` if it is None.

    Shares and caps count distinct questions. Training rows whose question is in the given `val` or
    `test` are dropped, and listed in the result's `leaks`.
    """
    pool = shuffled(train, settings.seed)
    leaks = pool.drop(_hash_inputs([*(val or []), *(test or [])], settings.seed)).tolist()
    held_out = {}
    limits = {"test": settings.test_limit(is_given=test is not None), "val": settings.max_val}
    for (split, limit), rows in zip(limits.items(), (test, val), strict=True):
        if rows is not None and split == "test" and settings.max_test == "auto":
            held_out[split] = given_test(rows, settings)
            continue
        if rows is None:
            tasks = pool.by_task(pool.questions())
            taken = np.concatenate([pool.hold_out(task, split, limit, settings) for task in tasks])
            dropped = pool.drop(pool.hashes[taken])
            rows = [train[i] for i in taken]
            copies = f", with their {len(dropped) - len(taken):,} repeats" * (
                len(dropped) > len(taken)
            )
            console.say(
                f"No data.{split}: holding out {len(rows)} training rows{copies}, by data.seed."
            )
        held_out[split] = subset(rows, split, limit, settings.seed, shuffled)
    if not len(pool.order):
        raise UserError(f"{settings.train}: no training rows are left beside the held-out ones.")
    kept = pool.take("train", settings.max_train)
    return Splits(kept, held_out["val"], held_out["test"], [train[i].where for i in leaks])


def given_test(rows: list[R], settings: Data) -> list[R]:
    """Return the rows to score of a test split that was given. Unless capped, that is all.

    Only a row with another's very prompt and truth is left out, since it adds no evidence.
    """
    if settings.max_test != "auto":
        return subset(rows, "test", settings.max_test, settings.seed)
    shuffled = []
    for _, same in itertools.groupby(rows, lambda row: row.set_name):
        in_set = ShuffledRows(list(same), settings.seed)
        shuffled += [in_set.rows[i] for i in in_set.in_turns(in_set.order)]
    distinct = {(x.set_name, x.input, x.media, x.setup, x.truth): x for x in shuffled}
    if len(distinct) < len(rows):
        console.say(
            f"The {len(rows):,} test rows hold {len(distinct):,} questions. Each is evaluated once."
        )
    return list(distinct.values())


def subset(
    rows: list[R],
    split: str,
    limit: int | None,
    seed: int,
    shuffled: type[ShuffledRows[R]] = ShuffledRows,
) -> list[R]:
    """Return the rows of at most `limit` questions of each set, shuffled by content and seed."""
    sets = (list(same) for _, same in itertools.groupby(rows, lambda row: row.set_name))
    return [row for each in sets for row in shuffled(each, seed).take(split, limit)]


def _hash_inputs(rows: Sequence[Row], seed: int) -> np.ndarray:
    """Return each row's `digest(seed, key)` as bytes, without the cost of a JSON encoder."""
    hashes = (hashlib.sha256(f'[{seed}, "{row.key}"]'.encode()).digest() for row in rows)
    return np.fromiter(hashes, dtype="S32", count=len(rows))


def held_out_size(split: str, available: int, limit: int | None, source: object) -> int:
    """Return how many of `available` rows go to the split "val" or "test": 1 to `limit`."""
    if available < 2:
        raise UserError(f"{source}: too few rows are left to hold any out as data.{split}.")
    return min(max(round(available * _HELD_OUT_SHARE[split]), 1), limit or available)
