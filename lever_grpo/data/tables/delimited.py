"""Reading CSV, TSV and similar files, as spreadsheets save them."""

import csv
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

from lever_grpo.data.limits import MAX_ROW
from lever_grpo.data.records import BadRows, Record
from lever_grpo.data.tables.formats import format_of
from lever_grpo.data.tables.headers import (
    HEADER_WITHIN,
    Lines,
    best_header,
    records_below_header,
    width,
)
from lever_grpo.data.tables.text_files import open_text
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

_CAUSES = {  # by the csv module's message
    "unexpected end of data": "a quote is never closed; is the file cut off?",
    "field larger than field limit": f"a field has more than the limit of {MAX_ROW:,} characters.",
}


def delimited_records(
    path: Path, expected: Collection[str], bad: BadRows, encoding: str | None
) -> Iterator[Record]:
    """Yield a record for each row below the header. `expected` names help to find the header."""
    csv.field_size_limit(MAX_ROW)
    with open_text(path, encoding) as file:
        start = file.tell()
        lines = [line[:10_000].removesuffix("\n") for line in islice(file, HEADER_WITHIN)]
        delimiter, skipped = _find_header(lines, expected, format_of(path) == ".tsv")

        def parse(quoted: bool) -> Lines:
            """Yield each row that is not blank, from the header on, after its line number."""
            file.seek(start)
            reader = csv.reader(
                islice(file, skipped, None),
                delimiter=delimiter,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                skipinitialspace=True,
                strict=True,
            )
            line = skipped + 1
            try:
                for cells in reader:
                    if width(cells):
                        yield line, cells
                    line = skipped + reader.line_num + 1
            except csv.Error as error:
                cause = _CAUSES.get(str(error).partition(" (")[0], "a stray quote.")
                raise UserError(f"{path}, row at line {line}: {cause}") from None

        rows = parse(quoted=delimiter != "\t" or not _quotes_are_text(path, parse))
        name = str(path)
        yield from records_below_header(
            path, rows, expected, bad, lambda number, line: f"{name}, row {number} (line {line})"
        )


def _find_header(lines: Sequence[str], expected: Collection[str], is_tsv: bool) -> tuple[str, int]:
    """Return the delimiter, and the index of the header among a file's first lines.

    `csv.Sniffer` gives up at a title above the header, and takes commas in a TSV's text for its
    delimiter.
    """
    ranks = {}
    for delimiter in "\t,;|" if is_tsv else ",\t;|":
        rows = [next(csv.reader([line], delimiter=delimiter), []) for line in lines]
        ranks[delimiter] = best_header(rows, expected)
    best = max(ranks, key=ranks.__getitem__)
    return best, -ranks[best].earliness


def _quotes_are_text(path: Path, parse: Callable[[bool], Lines]) -> bool:
    """Return whether a tab-separated file's quotation marks are text, and enclose no fields.

    They are if all its lines are equally wide, and reading them as quotes fails or joins lines.
    `parse(quoted)` reads the file's rows.
    """
    widths = Counter(len(cells) for _, cells in parse(False))
    try:
        if len(widths) != 1 or sum(1 for _ in parse(True)) >= widths.total():
            return False
    except UserError:
        return True
    console.warn(
        f"{path}: each line is read as a row, and quotation marks as text. "
        "If they enclose line breaks, save the file with commas instead of tabs."
    )
    return True
