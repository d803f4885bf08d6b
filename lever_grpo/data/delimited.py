"""CSV and its kin, as spreadsheets save them."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from lever_grpo.data.limits import MAX_ROW
from lever_grpo.data.records import BadRows, Record, column_key
from lever_grpo.data.text_files import open_text
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 30  # lines
_CAUSES = {
    "end of data": "a quote is never closed; is the file cut off?",
    "field limit": f"a field has more than the limit of {MAX_ROW:,} characters.",
}


def delimited_records(path: Path, expected: Collection[str], bad: BadRows) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW)
    with open_text(path) as file:
        lines = [line[:10_000].removesuffix("\n") for line in islice(file, _HEADER_WITHIN)]
        table = _Table(path, file, *_find_header(lines, expected, path.suffix.lower() == ".tsv"))
        rows = table.rows(quoted=not table.quotes_nothing())
        _, header = next(rows, (0, [""]))
        _refuse_repeated_names(path, header, expected)
        yield from _unless_cut(_records(path, header, rows, bad), header[-1], table, bad)


@dataclass
class _Table:
    path: Path
    file: TextIO
    delimiter: str
    skipped: int  # lines above the header
    last_line: str = ""

    def rows(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """Those that are not blank, each with the line where it starts."""
        reader = csv.reader(
            self._lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        line = self.skipped + 1
        try:
            for cells in reader:
                if _width(cells):
                    yield line, cells
                line = self.skipped + reader.line_num + 1
        except csv.Error as error:
            cause = next((v for k, v in _CAUSES.items() if k in str(error)), "a stray quote.")
            raise UserError(f"{self.path}, row at line {line}: {cause}") from None

    def quotes_nothing(self) -> bool:
        """Tab-separated files often don't, and then a quotation mark is just text."""
        if self.delimiter != "\t":
            return False
        widths = Counter(len(cells) for _, cells in self.rows(quoted=False))
        if len(widths) != 1:
            return False
        try:
            joined = widths.total() - sum(1 for _ in self.rows(quoted=True))
        except UserError:
            return True
        if joined > 0:
            console.warn(
                f"{self.path}: each line is read as a row, and quotation marks as text. "
                "If they enclose line breaks, save the file with commas instead of tabs."
            )
        return joined > 0

    def _lines(self) -> Iterator[str]:
        self.file.seek(0)
        for line in islice(self.file, self.skipped, None):
            self.last_line = line
            yield line


def _find_header(
    lines: Sequence[str], expected: Collection[str], tabs_first: bool
) -> tuple[str, int]:
    """The delimiter, and the early line that shows most of the expected names under it.

    Failing any expected name, it is the first line that is as wide as most.
    """
    merits = {}
    for delimiter in "\t" * tabs_first + _DELIMITERS:
        rows = [next(csv.reader([line], delimiter=delimiter), []) for line in lines]
        cells = Counter(column_key(cell) for row in rows for cell in row)
        names = {name for name in expected if cells[name] == 1}  # one that recurs is a label
        widths = Counter(filter(None, map(_width, rows)))
        usual = max(widths, key=widths.__getitem__, default=0)
        for index, row in enumerate(rows):
            matches, width = len(names & set(map(column_key, row))), _width(row)
            merits[delimiter, index] = (width > 0, matches, width == usual > 1, -index, len(row))
    return max(merits, key=lambda choice: merits[choice])


def _records(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], bad: BadRows
) -> Iterator[Record]:
    name, fewest, most = str(path), _width(header), len(header)
    for number, (line, cells) in enumerate(rows, 1):
        where = f"{name}, row {number} (line {line})"
        if len(cells) < fewest:
            bad.add(f"{where}: only {len(cells)} of {fewest} fields; is the file cut off?")
        elif len(cells) > most and _width(cells) > most:
            bad.add(f"{where}: {len(cells)} fields under {most} headers; is a quote missing?")
        else:
            yield Record(where, dict(zip(header, cells, strict=False)), file=path)


def _unless_cut(
    records: Iterator[Record], column: str, table: _Table, bad: BadRows
) -> Iterator[Record]:
    """The last row waits until it is known how the file ends."""
    if (last := next(records, None)) is None:
        return
    earlier = []
    for record in records:
        yield last
        earlier.append(last.fields.get(column, ""))
        last = record
    if table.last_line.endswith("\n") or not _is_cut(last.fields.get(column, ""), earlier):
        yield last
    else:
        bad.add(f"{last.where}: the file seems cut off. If it is whole, end this line.")


def _is_cut(last: str, earlier: list[str]) -> bool:
    """Whether a column of recurring labels ends in the mere beginning of one of them."""
    labels = set(earlier)
    recurring = len(earlier) >= 2 * len(labels)
    return (
        recurring and bool(last) and last not in labels and any(x.startswith(last) for x in labels)
    )


def _width(cells: list[str]) -> int:
    """How many cells there are, without the empty ones at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _refuse_repeated_names(path: Path, header: list[str], expected: Collection[str]) -> None:
    for name, count in Counter(map(column_key, header)).items():
        if count > 1 and name in expected:
            raise UserError(f"{path}: the header has {count} columns named {name}.")
