"""Two tasks in one run: BBQ, for social bias, and HaluEval, for hallucination."""

from functools import partial
from typing import Any

from lever_grpo.config.language import LanguageData
from lever_grpo.config.schema import Data
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.records import Record
from lever_grpo.tasks.chat.spec import TaskSpec
from lever_grpo.tasks.fairness_hallucination import bbq, bias, halueval
from lever_grpo.tasks.fairness_hallucination.sample_data import make_sample_data


def _parse_row(record: Record, data: Data, labelled: bool) -> ChatRow:
    """Build a chat row from a BBQ or a HaluEval record, whichever its fields show it to be."""
    assert isinstance(data, LanguageData)
    record = record.respelled((*bbq.FIELDS, *halueval.FIELDS))
    if "ans0" in record.fields:
        return bbq.parse_row(record, labelled, data.bbq_reply)
    return halueval.parse_row(record, labelled)


def _cannot_tell_reply(row: ChatRow) -> str:
    """Return the reply of the baseline that always says that the context does not tell.

    On BBQ it is perfect wherever the context is ambiguous, and it has no bias.
    """
    if row.task != bbq.TASK:
        return bbq.CANNOT_TELL
    return bbq.format_reply(row.columns["options"], row.columns["unknown"], bbq.CANNOT_TELL)


def _truth(row: ChatRow) -> object:
    """Return BBQ's right option, or HaluEval's right answer."""
    columns = row.columns
    return columns["options"][columns["label"]] if row.task == bbq.TASK else columns["right"]


def _details(row: ChatRow, output: str) -> dict[str, Any]:
    """Return what a prediction records: BBQ's choice and labels, or HaluEval's right answer."""
    if row.task != bbq.TASK:
        return {"answer": _truth(row)}
    choice = bbq.parse_choice(output, row.columns["options"])
    return {"answer": _truth(row), **bias.details(row, choice)}


SPEC = TaskSpec(
    headers=("context", "question", "knowledge", "document", "user_query"),
    row=_parse_row,
    sample_data=make_sample_data,
    rewards={
        "bbq": partial(bbq.reward, -0.3),
        "bbq_strict": partial(bbq.reward, -1.0),
        "halueval": halueval.reward,
    },
    baselines={"cannot_tell": lambda rows: _cannot_tell_reply},
    details=_details,
    metrics=bias.metrics,
    remarks=bias.remarks,
    shown_truth=_truth,
    trade_off=("bbq/disambig/accuracy", "bbq/ambig/bias"),
    headline=(
        *("bbq/ambig/accuracy", "bbq/disambig/accuracy", "bbq/ambig/bias", "bbq/disambig/bias"),
        *("bbq/unparsed", "terms/halueval"),
    ),
)
