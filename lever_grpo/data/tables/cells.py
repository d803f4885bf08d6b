"""Parsing the lists and objects that a spreadsheet can only hold as text."""

import ast
import warnings
from typing import Any

from lever_grpo.data.limits import MAX_FIELD
from lever_grpo.data.tables.json_files import is_too_deep, parse_json
from lever_grpo.errors import UserError
from lever_grpo.runtime import console


def parse_cell(cell: Any) -> Any:
    """Return the list or dict that a text cell spells, or else the cell unchanged.

    The text may be JSON, or Python literals as pandas writes them. It is never run.
    """
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return parse_json(cell, "a cell")
    except UserError:
        if len(cell) > MAX_FIELD:
            return cell
    try:
        with warnings.catch_warnings(action="ignore"):  # about invalid escapes
            value = ast.literal_eval(cell.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return cell
    return value if isinstance(value, dict | list) and not is_too_deep(value) else cell


def warn_if_list(text: str, where: str) -> None:
    """Warn if a value looks like a list, in a column where it is read as plain text."""
    if isinstance(value := parse_cell(text), list) and set(map(type, value)) & {str, dict}:
        console.warn(
            f"{where}: {text[:40]!r} looks like a list, and is read as plain text. "
            "If a list is meant, save the rows as JSON Lines or Parquet."
        )
