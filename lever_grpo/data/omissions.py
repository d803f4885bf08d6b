"""Stopping, or warning, where the model would miss a part of a row."""

from lever_grpo.config.schema import Data
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

_named: set[str] = set()  # the warnings that have been given


def report_omission(data: Data, where: str, omission: str) -> None:
    """Stop for the row at `where`, or under `data.on_omission=warn` name this omission once.

    `omission` says what the model would miss, and what to do about it.
    """
    if data.on_omission == "stop":
        raise UserError(f"{where}: {omission} To go on regardless, set data.on_omission=warn.")
    warn_once(where, omission)


def warn_once(where: str, warning: str) -> None:
    """Give a warning for the first row that it applies to."""
    if warning not in _named:
        _named.add(warning)
        console.warn(f"{where}: {warning}")
