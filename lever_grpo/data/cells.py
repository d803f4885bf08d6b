"""Lists and objects that a spreadsheet can only hold as text."""

import ast
import warnings
from typing import Any

from lever_grpo.data.json_files import is_too_deep, parse_json
from lever_grpo.data.limits import MAX_FIELD
from lever_grpo.errors import UserError
from lever_grpo.runtime import console


def unpacked(cell: Any) -> Any:
    """What a text spells in JSON, or in Python's literals as pandas writes them. Else the cell."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return parse_json(cell, "a cell")
    except UserError:
        return _literal(cell) if len(cell) <= MAX_FIELD else cell


def _literal(cell: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd escapes
            value = ast.literal_eval(cell.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return cell
    return value if isinstance(value, dict | list) and not is_too_deep(value) else cell


def warn_of_a_list(text: str, where: str) -> None:
    """For a column where text is valid, and so is taken at its word."""
    if isinstance(value := unpacked(text), list) and {type(one) for one in value} & {str, dict}:
        console.warn(
            f"{where}: {text[:40]!r} looks like a list, and is read as plain text. "
            "If a list is meant, save the rows as JSON Lines or Parquet."
        )
