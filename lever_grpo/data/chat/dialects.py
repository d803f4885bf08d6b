"""Finding the prompt and the completion in TRL's, Alpaca's, ShareGPT's and others' rows."""

from typing import Any, NamedTuple

from lever_grpo.config.schema import Data
from lever_grpo.data.chat.messages import standard_messages
from lever_grpo.data.chat.tools import without_nulls
from lever_grpo.data.records import Record, column_key
from lever_grpo.data.tables.cells import parse_cell

_TRL_COLUMNS = ("prompt", "messages", "question", "text", "input")
_SHAREGPT_COLUMNS = ("conversations", "conversation")
PROMPT_COLUMNS = (*_TRL_COLUMNS, *_SHAREGPT_COLUMNS, "query", "instruction", "problem")


class Exchange(NamedTuple):
    """A row's prompt and completion, each as text or messages that are yet to be validated."""

    column: str  # the prompt's own, or "" if the prompt is put together from several
    prompt: Any
    completion: Any
    answer: Any = None  # what the row's format holds in place of an `answer` column
    is_whole: bool = False  # whether the two are one conversation, cut before its last reply
    is_instruction: bool = False  # whether a prompt of plain text is a request


def exchange_of(record: Record, data: Data, labelled: bool) -> Exchange:
    """Return a record's prompt and any completion. Raise ValueError if it is a bad row."""
    needs_target = labelled and bool(data.target_column)
    column = record.column(data.input_column, PROMPT_COLUMNS, "input")
    target = record.column(data.target_column, ("completion",), "target", needs_target)
    cells = [record.fields[column], record.fields.get(target)]
    exchange = Exchange(column, *(without_nulls(cells) if record.is_padded else cells))
    return _in_its_dialect(exchange, record, is_named=bool(data.input_column))


def _in_its_dialect(exchange: Exchange, record: Record, is_named: bool) -> Exchange:
    """Complete an exchange with the other columns that its format gives a meaning to."""
    column, prompt, completion, *_ = exchange
    if (key := column_key(column)) == "messages":
        return _without_reply(Exchange(column, standard_messages(prompt), completion))
    if key in _SHAREGPT_COLUMNS and isinstance(turns := parse_cell(prompt), list) and turns:
        return _sharegpt(Exchange(column, standard_messages(turns), completion), record)
    if key == "query" and not isinstance(prompt, list) and not is_named:
        prompt = _after_history(record, _text(record, "query"))
    elif not is_named and _is_alpaca(record, key):
        prompt = "\n".join(filter(None, (_text(record, "instruction"), _text(record, "input"))))
        if _name(record, "system", "history"):  # plain text has no place for these
            prompt = _after_history(record, prompt)
    elif isinstance(verl := record.fields.get("reward_model"), dict):
        return exchange._replace(answer=verl.get("ground_truth"))
    else:
        return exchange
    reply = record.fields.get(_name(record, "output", "response"))
    reply = reply if isinstance(reply, str | int | float) and reply == reply else None
    completion = reply if completion is None else completion
    return Exchange("", prompt, completion, reply, is_whole=True, is_instruction=True)


def _is_alpaca(record: Record, key: str) -> bool:
    """Return whether a record, whose likeliest prompt is the column `key`, is one of Alpaca's.

    Those may have a `text` too, which holds the answer.
    """
    if key not in ("instruction", "input", "text") or not _name(record, "instruction"):
        return False
    return key != "text" or bool(_name(record, "input", "output", "response"))


def _sharegpt(exchange: Exchange, record: Record) -> Exchange:
    """Put the record's `system` before its turns, and take the last of them as the reply."""
    turns = exchange.prompt
    if not (isinstance(turns[0], dict) and turns[0].get("role") == "system"):
        turns = [*_system(record), *turns]
    exchange = _without_reply(exchange._replace(prompt=turns))
    has_reply = len(exchange.prompt) < len(turns)
    return exchange._replace(answer=turns[-1].get("content")) if has_reply else exchange


def _without_reply(exchange: Exchange) -> Exchange:
    """Move the assistant's last message, if the prompt ends with one, to the completion."""
    column, messages = exchange.column, exchange.prompt
    last = messages[-1] if isinstance(messages, list) and messages else None
    is_reply = isinstance(last, dict) and last.get("role") == "assistant"
    return Exchange(column, messages[:-1], messages[-1:], is_whole=True) if is_reply else exchange


def _after_history(record: Record, question: str) -> list[dict[str, Any]]:
    """Return the record's `system` and `history` as messages, followed by the user's question."""
    if not question:
        raise ValueError("the prompt is empty")
    history, messages = parse_cell(record.fields.get(_name(record, "history"))), _system(record)
    for pair in history if isinstance(history, list) else filter(None, [history]):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError(f"history must list [query, response] pairs, not {str(pair)[:40]!r}")
        asked, answered = pair
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return [*messages, {"role": "user", "content": question}]


def _system(record: Record) -> list[dict[str, Any]]:
    """Return the record's `system` column as a list of one message, or of none."""
    return [{"role": "system", "content": text}] if (text := _text(record, "system")) else []


def _text(record: Record, key: str) -> str:
    """Return a column's text, or "" if it is missing or blank."""
    value = record.fields.get(_name(record, key))
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"{key} must be text, and is a {type(value).__name__}")
    return "" if value is None or value != value or not str(value).strip() else str(value)


def _name(record: Record, *keys: str) -> str:
    """Return how the record spells the first of these columns that it has, or else ""."""
    return record.column(None, keys, "input", required=False)
