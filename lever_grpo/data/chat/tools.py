"""Tools' schemas and tool calls as files hold them, in the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lever_grpo.data.tables.cells import parse_cell

Tools = Sequence[Mapping[str, Any]]  # each is {"type": "function", "function": its JSON schema}


def tools_in(cell: Any) -> Tools:
    """Return the tools that a `tools` column lists. It has none if it holds anything else."""
    listed = parse_cell(cell)
    entries = [*map(_as_function, listed if isinstance(listed, list) else [listed])]
    return tuple(filter(None, entries)) if all(entries) else ()


def tool_calls_in(cell: Any) -> list[dict[str, Any]]:
    """Return a call or a list of calls, each with its arguments as a dict, or raise ValueError."""
    listed, calls = parse_cell(cell), []
    for entry in listed if isinstance(listed, list) else [listed]:
        if not (call := _as_function(entry)):
            raise ValueError(f"a tool call must be JSON with a name, and is {str(entry)[:40]!r}")
        function = call["function"]
        arguments = _as_object(function.get("arguments"))
        calls.append(call | {"function": function | {"arguments": arguments}})
    return calls


def tool_names(tools: Tools) -> list[str]:
    """Return the names of tools, or of those that some calls call."""
    return [tool["function"]["name"] for tool in tools]


def _as_function(entry: Any) -> dict[str, Any] | None:
    """Return a schema or a call within its usual wrapper, or None if it has no name."""
    if not isinstance(entry := parse_cell(entry), dict):
        return None
    entry = {key: value for key, value in entry.items() if value is not None}
    wrapped = entry if "function" in entry else {"function": entry}
    is_named = isinstance(inner := wrapped["function"], dict) and isinstance(inner.get("name"), str)
    return {"type": "function"} | wrapped if is_named else None


def _as_object(arguments: Any) -> dict[str, Any]:
    """Return a call's arguments, which OpenAI writes as JSON text, and some files encode twice."""
    decoded = arguments or {}
    with suppress(ValueError, RecursionError):
        while isinstance(decoded := parse_cell(decoded), str):
            decoded = json.loads(decoded)
    if not isinstance(decoded, dict):
        raise ValueError(
            f"a call's arguments must be a JSON object, and are {str(arguments)[:40]!r}"
        )
    return decoded


def without_nulls(value: Any) -> Any:
    """Drop null fields at every depth, since Parquet gives each object all the others' fields."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
