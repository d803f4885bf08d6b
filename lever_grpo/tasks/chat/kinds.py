"""What a kind of data brings. `data.kind=NAME` is the `KIND` of the module `tasks.NAME`."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lever_grpo.config.schema import Data, Sources
from lever_grpo.data.conversations import ChatRow
from lever_grpo.data.records import BadRows, Record, column_key
from lever_grpo.data.tables import read_table
from lever_grpo.errors import UserError
from lever_grpo.groups import Prediction


@dataclass(frozen=True)
class Kind:
    headers: Sequence[str]  # usual column names, which help to find a table's header
    # From a record, the data settings, and whether its truth is needed. Raises ValueError.
    row: Callable[[Record, Data, bool], ChatRow]
    sample: Callable[[int], dict[str, list[dict[str, Any]]]]  # generated fields, by split
    rewards: Mapping[str, Callable[..., Any]]
    baselines: Mapping[str, Callable[[ChatRow], str]] = field(default_factory=dict)
    details: Callable[[ChatRow, str], dict[str, Any]] = lambda row, output: {}
    metrics: Callable[[Sequence[Prediction]], dict[str, float]] = lambda predictions: {}
    headline: Sequence[str] = ()  # those of its metrics that the closing table shows

    def read(self, given: Sources, split: str, data: Data, labelled: bool = True) -> list[ChatRow]:
        bad = BadRows(data.skip_bad_rows)
        headers = [*self.headers, *filter(None, [data.input_column])]
        records = read_table(given, split, list(map(column_key, headers)), bad)
        return bad.convert(records, lambda record: self.row(record, data, labelled), given)

    def sample_rows(self, data: Data) -> dict[str, list[ChatRow]]:
        return {
            split: [
                self.row(Record(f"sample data, {split} row {number}", fields), data, True)
                for number, fields in enumerate(rows, 1)
            ]
            for split, rows in self.sample(data.seed).items()
        }


def kind_named(name: str) -> Kind:
    module = f"lever_grpo.tasks.{name}"
    kind = importlib.util.find_spec(module) and getattr(
        importlib.import_module(module), "KIND", None
    )
    if not isinstance(kind, Kind):
        raise UserError(f"data.kind={name} is not one of: custom, math, fairness_hallucination.")
    return kind
