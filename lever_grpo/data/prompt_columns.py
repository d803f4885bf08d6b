"""Joining a row's passage, options and system message to its prompt."""

from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from lever_grpo.data.records import Record, column_key, find_columns
from lever_grpo.data.tables.cells import parse_cell

# SQuAD's and Dolly's, BoolQ's and DROP's, and RACE's; MMLU's and ARC's; OpenOrca's and ms-swift's.
PASSAGES = ("context", "passage", "article")
_OPTIONS = ("choices", "options")
_SYSTEM = ("system", "system_prompt")


class Joined(NamedTuple):
    """A prompt with further columns in it."""

    prompt: Any
    columns: tuple[str, ...] = ()  # those that were not in it already
    options: Sequence[str] = ()  # those that were given letters here


def with_columns(
    prompt: Any, record: Record, named: Sequence[str] | None, usual: tuple[str, ...] = ()
) -> Joined:
    """Add the `named` columns to a prompt, or else those of the well-known formats.

    Messages are a whole prompt, which only a system message joins unasked.
    """
    usual = usual or ((*_SYSTEM, *PASSAGES, *_OPTIONS) if isinstance(prompt, str) else _SYSTEM)
    if named is None:
        names = find_columns(tuple(record.fields), usual)
    else:
        names = [record.column(name, (), "prompt") for name in named]
    if isinstance(prompt, list) and any(_is_system(turn) for turn in prompt):
        names = [name for name in names if column_key(name) not in _SYSTEM]
    if not names:
        return Joined(prompt)
    shown = "\n".join(texts_in(prompt))
    cells = {name: parse_cell(record.fields[name]) for name in names}
    cells = {name: x for name, x in cells.items() if not all(y in shown for y in texts_in(x))}
    system, before, after, options = [], "", "", list[str]()
    for name, cell in cells.items():
        if column_key(name) in _SYSTEM:
            system.append(str(record.fields[name]))
        elif column_key(name) in _OPTIONS and isinstance(cell, dict | list):
            labelled = _labelled(cell)
            after += "".join(f"\n{label}. {text}" for label, text in labelled.items())
            options = [*labelled.values()] if isinstance(cell, list) else []
        else:
            written = record.fields[name]
            text = written if isinstance(written, str) else "\n".join(texts_in(cell))
            before += f"{name.strip().replace('_', ' ').capitalize()}: {text.strip()}\n\n"
    first = [{"role": "system", "content": "\n\n".join(system)}] if system else []
    return Joined(_around(prompt, first, before, after), tuple(cells), options)


def texts_in(cell: Any) -> Iterator[str]:
    """Yield each text or number in a cell that is not blank, at any depth."""
    if isinstance(cell, dict | list | tuple):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from texts_in(item)
    elif cell is not None and cell == cell and str(cell).strip():
        yield str(cell).strip()


def _labelled(options: Any) -> dict[str, str]:
    """Return options by their labels: from a list, from ARC's two lists, or from a dict."""
    if isinstance(options, dict) and {"label", "text"} <= options.keys():
        return dict(zip(options["label"], options["text"], strict=True))
    if isinstance(options, dict):
        return options
    if len(options) > len(ascii_uppercase):
        raise ValueError(f"it has {len(options)} options, which is more than there are letters")
    return {
        letter: " ".join(texts_in(x)) for letter, x in zip(ascii_uppercase, options, strict=False)
    }


def _around(prompt: Any, system: list[Any], before: str, after: str) -> Any:
    """Put text around a prompt's question, and a system message first."""
    if isinstance(prompt, str):
        text = before + prompt + after
        return [*system, {"role": "user", "content": text}] if system else text
    if not (isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt)):
        return prompt  # which is refused later
    turns, roles = list(prompt), [turn.get("role") for turn in prompt]
    if "user" in roles and (before or after):
        index = len(roles) - 1 - roles[::-1].index("user")
        content = turns[index].get("content")
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        parts = [{"type": "text", "text": before}, *parts, {"type": "text", "text": after}]
        turns[index] = turns[index] | {"content": parts}
    return [*system, *turns]


def _is_system(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role") == "system"
