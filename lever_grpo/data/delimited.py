"""CSV and its kin, as spreadsheets save them."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from lever_grpo.data.files import read_text
from lever_grpo.data.records import BadRows, Record, column_key
from lever_grpo.errors import UserError

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 30  # lines


def read_delimited(path: Path, expected: Collection[str], bad: BadRows) -> list[Record]:
    """The header is the early line, under the delimiter, that shows most of the expected names."""
    text = read_text(path)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    delimiter, skipped = _find_header(text, expected, path.suffix.lower() == ".tsv")
    rows = iter(_parse(path, text, delimiter, skipped))
    _, header = next(rows, (0, [""]))
    _refuse_repeated_names(path, header, expected)
    records = []
    for number, (line, cells) in enumerate(rows, 1):
        where = f"{path}, row {number} (line {line})"
        if len(cells) < _width(header):
            bad.add(f"{where}: only {len(cells)} of {_width(header)} fields; is the file cut off?")
        elif _width(cells) > len(header):
            bad.add(
                f"{where}: {len(cells)} fields under {len(header)} headers; is a quote missing?"
            )
        else:
            records.append(Record(where, dict(zip(header, cells, strict=False))))
    if not text.endswith("\n") and _last_label_is_cut(records, header[-1]):
        bad.add(f"{records.pop().where}: the file seems cut off. If it is whole, end this line.")
    return records


def _find_header(text: str, expected: Collection[str], tabs_first: bool) -> tuple[str, int]:
    """Failing any expected name, it is the first line that is as wide as most."""
    lines = [line[:10_000] for line in text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]]
    merits = {}
    for delimiter in "\t" * tabs_first + _DELIMITERS:
        rows = [next(csv.reader([line], delimiter=delimiter), []) for line in lines]
        cells = Counter(column_key(cell) for row in rows for cell in row)
        names = {name for name in expected if cells[name] == 1}  # one that recurs is a label
        [(usual, _)] = Counter(_width(row) for row in rows if _width(row)).most_common(1) or [
            (0, 0)
        ]
        for index, row in enumerate(rows):
            matches, width = len(names & set(map(column_key, row))), _width(row)
            merits[delimiter, index] = (width > 0, matches, width == usual > 1, -index, len(row))
    return max(merits, key=lambda choice: merits[choice])


def _parse(path: Path, text: str, delimiter: str, skipped: int) -> list[tuple[int, list[str]]]:
    body = text.split("\n", skipped)[-1]
    # Tab-separated files often quote nothing, and then a quotation mark is just text.
    plain = list(_rows(path, body, delimiter, skipped, quoted=False)) if delimiter == "\t" else []
    rectangular = len({len(cells) for _, cells in plain}) == 1
    try:
        rows = list(_rows(path, body, delimiter, skipped, quoted=True))
    except UserError:
        if not rectangular:
            raise
        return plain
    return plain if rectangular and len(plain) > len(rows) else rows


def _rows(
    path: Path, body: str, delimiter: str, skipped: int, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line where it starts."""
    reader = csv.reader(
        io.StringIO(body),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = skipped + 1
    try:
        for cells in reader:
            if _width(cells):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        cut_off = "end of data" in str(error)
        cause = "a quote is never closed; is the file cut off?" if cut_off else "a stray quote."
        raise UserError(f"{path}, row at line {line}: {cause}") from None


def _width(cells: list[str]) -> int:
    """How many cells there are, without the empty ones at the end."""
    return max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)


def _refuse_repeated_names(path: Path, header: list[str], expected: Collection[str]) -> None:
    for name, count in Counter(map(column_key, header)).items():
        if count > 1 and name in expected:
            raise UserError(f"{path}: the header has {count} columns named {name}.")


def _last_label_is_cut(records: list[Record], column: str) -> bool:
    """Whether a column of recurring labels ends in the mere beginning of one of them."""
    if not records:
        return False
    *earlier, last = (record.fields.get(column, "") for record in records)
    labels = set(earlier)
    recurring = len(earlier) >= 2 * len(labels)
    return (
        recurring and bool(last) and last not in labels and any(x.startswith(last) for x in labels)
    )
