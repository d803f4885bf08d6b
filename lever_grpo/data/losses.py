"""Stopping, or warning, where the model would miss a part of a row."""

from lever_grpo.config.schema import Data
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

_named: set[str] = set()  # the losses that have had their warning


def report_loss(data: Data, where: str, loss: str) -> None:
    """Stop for the row at `where`, or under `data.on_loss=warn` name this loss once.

    `loss` says what the model would miss, and what to do about it.
    """
    if data.on_loss == "stop":
        raise UserError(f"{where}: {loss} To go on regardless, set data.on_loss=warn.")
    if loss not in _named:
        _named.add(loss)
        console.warn(f"{where}: {loss}")
