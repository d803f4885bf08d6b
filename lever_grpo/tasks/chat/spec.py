"""The definition of a chat task. `data.kind=NAME` takes it from the module `tasks.NAME`."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from lever_grpo import tasks
from lever_grpo.config.language import HeldOut, LanguageConfig
from lever_grpo.config.schema import Data
from lever_grpo.core.rollouts import Prediction
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.records import BadRows, Record, column_key
from lever_grpo.data.rows import Row
from lever_grpo.data.tables.cells import warn_if_list
from lever_grpo.data.tables.in_memory import memory_records
from lever_grpo.data.tables.sources import SpecialReader, read_table, split_sources
from lever_grpo.episodes.toolbox import Toolbox
from lever_grpo.errors import UserError
from lever_grpo.workers.placement import Workers

# A baseline takes the rows of a split, and returns a function that answers each of them.
Baseline = Callable[[Sequence[ChatRow]], Callable[[ChatRow], str]]


@dataclass(frozen=True)
class TaskSpec:
    """Everything that is particular to one chat task: its rows, rewards, baselines and metrics."""

    headers: Sequence[str]  # usual column names, which help to find a table's header
    # Converts a record, given the data settings and whether it needs a true answer.
    # Raises ValueError for a bad row.
    row: Callable[[Record, Data, bool], ChatRow]
    sample_data: Callable[[int], dict[str, list[dict[str, Any]]]]  # generated fields, by split
    rewards: Mapping[str, Callable[..., Any]]
    baselines: Mapping[str, Baseline] = field(default_factory=dict)
    special: SpecialReader = lambda path: None  # reads files that are not tables
    workers: Workers | None = None  # which call the user's code
    toolbox: Toolbox | None = None  # if rollouts are episodes
    prepare: Callable[[ChatRow], ChatRow] = lambda row: row  # makes it start an episode
    # Makes an SFT target that is costly. Only the rows that SFT has time for get one.
    target: Callable[[ChatRow], str] | None = None
    illustrate: Callable[[ChatRow, Prediction], Image.Image] | None = None  # draws `details`
    # Returns what `predict` adds to a row and its answer.
    # It may write files, named after the path.
    predicted: Callable[[ChatRow, str, Path], dict[str, Any]] = lambda row, answer, path: {}
    # Returns what is stored with a prediction, for `metrics` to use.
    details: Callable[[ChatRow, str], dict[str, Any]] = lambda row, output: {}
    metrics: Callable[[Sequence[Prediction]], dict[str, float]] = lambda predictions: {}
    remarks: Callable[[Sequence[Prediction]], list[str]] = lambda predictions: []  # on test results
    headline: Sequence[str] | None = ()  # the metrics that the closing table shows; None is its own
    trade_off: tuple[str, str] | None = None  # two metrics that the report plots against each other
    # Returns the row's truth as people read it, beside its completions.
    shown_truth: Callable[[ChatRow], object] = lambda row: row.columns.get("answer", row.completion)
    own_columns: Sequence[str] | None = None  # those that it reads; None is all of a fixed format
    truth: Callable[[Row], object] = lambda row: None  # a hashable true answer, if the row has one

    def read_splits(self, data: Data) -> dict[str, list[ChatRow]]:
        """Read the rows of each split that the settings name, or that `data.train` holds."""
        sources = split_sources(data, self.special)
        return {split: self.read(source, split, data) for split, source in sources.items()}

    def read(self, source: HeldOut, split: str, data: Data, labelled: bool = True) -> list[ChatRow]:
        """Read a split's files or data sets as this task's rows.

        With `labelled=False`, as for `predict`, the rows need no true answers.
        """
        if isinstance(source, dict):
            sets = {name: self.read(each, split, data, labelled) for name, each in source.items()}
            return [replace(row, set_name=name) for name, rows in sets.items() for row in rows]
        bad = BadRows(data.skip_bad_rows)
        headers = [column_key(name) for name in (*self.headers, data.input_column) if name]
        records = read_table(source, split, headers, bad, self.special, data.encoding)

        def convert(record: Record) -> ChatRow:
            row = self.prepare(self.row(record, data, labelled))
            return row if labelled else replace(row, written=record.fields)

        rows = bad.convert(records, convert, source)
        warn_if_list(rows[0].input, rows[0].where)
        return rows

    def sample_rows(self, data: Data) -> dict[str, list[ChatRow]]:
        """Generate the task's own data, and return its rows by split."""

        def convert(record: Record) -> ChatRow:
            return self.prepare(self.row(record, data, True))

        bad, rows = BadRows(data.skip_bad_rows), {}
        for split, fields in self.sample_data(data.seed).items():
            records = memory_records(name := f"the task's {split} data", fields, bad)
            rows[split] = bad.convert(records, convert, name)
        return rows


def spec_for(config: LanguageConfig, device: torch.device) -> TaskSpec:
    """Return the spec of the task that `data.kind` names. Raise UserError if there is none."""
    modules = [module.name for module in pkgutil.iter_modules(tasks.__path__)]
    if config.data.kind in modules and (make := _spec_factory(config.data.kind)):
        return make(config, device)
    kinds = ", ".join(filter(_spec_factory, modules))
    raise UserError(f"data.kind={config.data.kind} is not one of: {kinds}, or FILE.py:CLASS.")


def _spec_factory(name: str) -> Callable[[LanguageConfig, torch.device], TaskSpec] | None:
    """Import the module `tasks.NAME`, and return a function that makes its spec, if it has one.

    A module has a `SPEC`, or a `make_spec` if its rewards or its data need the settings.
    """
    module = importlib.import_module(f"{tasks.__name__}.{name}")
    if hasattr(module, "SPEC"):
        return lambda config, device: module.SPEC
    return getattr(module, "make_spec", None)
