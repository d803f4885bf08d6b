"""Reading one sheet of an Excel workbook. Its cells become text, as those of a CSV file are."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from lever_grpo.data.limits import MAX_DOCUMENT
from lever_grpo.data.records import BadRows, Record
from lever_grpo.data.tables.folders import split_named
from lever_grpo.data.tables.headers import HEADER_WITHIN, best_header, records_below_header, width
from lever_grpo.errors import UserError
from lever_grpo.runtime import console
from lever_grpo.runtime.extras import require


def workbook_records(
    path: Path, split: str, expected: Collection[str], bad: BadRows
) -> Iterator[Record]:
    """Return a record for each row below the header of the sheet that `_choose_sheet` picks."""
    openpyxl = require("openpyxl", extra="excel")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_DOCUMENT:
                raise UserError(f"{path}: it unpacks to over the limit of {MAX_DOCUMENT:,} bytes.")
        # The library gives either the formulas or their stored results, and both are needed.
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and other parts it skips
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as results,
            closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        ):
            sheet, skipped = _choose_sheet(path, results.worksheets, split, expected)
            place = f"{path}, sheet {sheet.title}"
            lines = list(_read_lines(place, sheet, formulas[sheet.title], skipped, bad))
    except UserError:
        raise
    except MemoryError:
        raise UserError(f"{path}: there is not enough memory to read it.") from None
    except Exception as error:  # the archive, its XML and the library each have their own errors
        raise UserError(f"{path}: not a whole Excel workbook, or encrypted ({error}).") from None
    columns = max((len(cells) for _, cells in lines), default=0)
    padded = ((line, cells + [""] * (columns - len(cells))) for line, cells in lines)
    return records_below_header(path, padded, expected, bad, lambda _, line: f"{place}, row {line}")


def _choose_sheet(
    path: Path, sheets: list[Any], split: str, expected: Collection[str]
) -> tuple[Any, int]:
    """Return the sheet to read, and the number of rows above its header.

    It is the first with an expected column, preferring one that is named after `split`, or else
    after no split. The others get a warning.
    """
    headers = {
        sheet: best_header([_texts(row) for row in islice(_rows(sheet), HEADER_WITHIN)], expected)
        for sheet in sheets
    }

    def rank(sheet: Any) -> tuple[bool, ...]:
        header, named = headers[sheet], split_named(sheet.title)
        is_visible = sheet.sheet_state == "visible"
        return header.has_cells, header.matches > 0, is_visible, named == split, named is None

    chosen = max(sheets, key=rank)
    if others := [s.title for s in sheets if s is not chosen and any(map(any, s.values))]:
        console.warn(
            f"{path}: reading the sheet {chosen.title} for {split}, and not {', '.join(others)}. "
            "To use another, save it as a file of its own."
        )
    return chosen, -headers[chosen].earliness


def _read_lines(
    place: str, results: Any, formulas: Any, skipped: int, bad: BadRows
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the texts of each row that is not blank, from the header on."""
    rows, has_warned = enumerate(zip(_rows(results), _rows(formulas), strict=True), 1), False
    for line, (cells, typed) in islice(rows, skipped, None):
        if cell := next(filter(_is_shown_otherwise, () if has_warned else cells), None):
            has_warned = True
            console.warn(
                f"{place}: cells are read by value, and not as they are shown. {cell.coordinate} "
                f"has the format {cell.number_format}, and is read as {_text(cell.value)}."
            )
        pairs = zip(cells, typed, strict=True)
        if unsolved := [cell.coordinate for cell, entry in pairs if _lacks_result(cell, entry)]:
            bad.add(f"{place}, row {line}: the formula in {unsolved[0]} has no stored result.")
        elif filled := width(texts := _texts(cells)):
            yield line, texts[:filled]


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    """Yield the cells of each of a sheet's rows, blank rows included."""
    sheet.reset_dimensions()  # some programs state too small a size, which would hide rows
    yield from sheet.iter_rows()


def _is_shown_otherwise(cell: Any) -> bool:
    """Return whether a cell's format may change its text, as 0% does to 0.5 and 000 to 7."""
    is_formatted = cell.number_format not in ("General", "@", "0")
    return is_formatted and not isinstance(cell.value, str | None)


def _lacks_result(result: Any, entry: Any) -> bool:
    """Return whether a cell is a formula that no spreadsheet program has computed."""
    return entry.data_type == "f" and result.data_type == "n" and result.value is None


def _texts(cells: tuple[Any, ...]) -> list[str]:
    return [_text(cell.value) for cell in cells]


def _text(value: Any) -> str:
    """Return a cell's value as text, with a date in ISO's order."""
    match value:
        case str():  # Excel stores a carriage return as _x000D_
            return re.sub("(_x000D_|\r)\n?", "\n", value)
        case bool():
            return str(value).upper()
        case float():
            return f"{value:.15g}"  # Excel's own precision, at which 0.1 + 0.2 is 0.3
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
