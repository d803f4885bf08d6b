"""Finding the header of a grid of text cells, and making records of the rows below it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from lever_grpo.data.records import BadRows, Record, column_key
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

HEADER_WITHIN = 30  # lines

# A spreadsheet's closing row: a word for a sum, and then nothing but figures.
_TOTAL = re.compile(r"(grand )?(totals?|sum):?(\s[\W\d]*(rows?)?)?", re.I)

Lines = Iterator[tuple[int, list[str]]]  # the line where each row starts, and its cells


class HeaderRank(NamedTuple):
    """How much a line looks like a header. The greatest is the likeliest."""

    has_cells: bool
    matches: int  # the expected names that it shows
    has_usual_width: bool
    earliness: int  # its index, negated
    length: int


def best_header(rows: Sequence[list[str]], expected: Collection[str]) -> HeaderRank:
    """Return the rank of the likeliest header among a table's first rows.

    That is the row that shows most of the expected names or, failing any, the first that is as
    wide as most.
    """
    cells = Counter(column_key(cell) for row in rows for cell in row)
    names = {name for name in expected if cells[name] == 1}  # a name that recurs is a label
    widths = Counter(filter(None, map(width, rows)))
    usual = max(widths, key=widths.__getitem__, default=0)

    def rank(index: int, row: list[str]) -> HeaderRank:
        matches, filled = len(names & set(map(column_key, row))), width(row)
        return HeaderRank(filled > 0, matches, filled == usual > 1, -index, len(row))

    return max(rank(index, row) for index, row in enumerate(rows or [[]]))


def records_below_header(
    path: Path,
    lines: Lines,
    expected: Collection[str],
    bad: BadRows,
    locate: Callable[[int, int], str],
) -> Iterator[Record]:
    """Take the first row as the header, and yield a record for each later row that fits it.

    `locate` names a row for messages, given its number below the header and its line.
    """
    _, header = next(lines, (0, [""]))
    for name, count in Counter(map(column_key, header)).items():
        if count > 1 and name in expected:
            raise UserError(f"{path}: the header has {count} columns named {name}.")
    fewest, most = width(header), len(header)
    end = (0, list[str]())
    for number, ((line, cells), following) in enumerate(pairwise(chain(lines, [end])), 1):
        where = locate(number, line)
        if following is end and _TOTAL.fullmatch(" ".join(cells).strip()):
            console.say(f"{where} is a total, and is left out.")
        elif len(cells) < fewest:
            bad.add(f"{where}: only {len(cells)} of {fewest} fields; is the file cut off?")
        elif len(cells) > most and width(cells) > most:
            bad.add(f"{where}: {len(cells)} fields under {most} headers; is a quote missing?")
        else:
            yield Record(where, dict(zip(header, cells, strict=False)), file=path)


def width(cells: list[str]) -> int:
    """Count a row's cells, without the empty ones at its end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count
