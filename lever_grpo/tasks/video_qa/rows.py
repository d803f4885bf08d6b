"""Parsing rows in Qwen-VL's conversation format."""

from dataclasses import replace
from typing import Any

from lever_grpo.config.media import MAX_FRAMES
from lever_grpo.config.schema import Data
from lever_grpo.core.seeds import digest
from lever_grpo.data.chat.conversations import ChatRow, chat_row
from lever_grpo.data.clips import Segments, VideoClip
from lever_grpo.data.limits import MAX_CLIP_FRAMES
from lever_grpo.data.media import COLUMNS, media_of
from lever_grpo.data.records import MissingColumn, Record, column_key, format_names
from lever_grpo.data.tables.cells import parse_cell
from lever_grpo.episodes.rewards.combined import block

_CHAT_ROLES = ("system", "user", "assistant")
_ROLES = {"human": "user", "gpt": "assistant"} | {role: role for role in _CHAT_ROLES}


def parse_row(record: Record, data: Data, labelled: bool) -> ChatRow:
    """Build a chat row from a Qwen-VL conversation, whose last turn is the answer if `labelled`."""
    fields = {column_key(name): value for name, value in record.fields.items()}
    if "conversations" not in fields:
        raise MissingColumn(
            f"there is no field named conversations. It has: {format_names(fields)}"
        )
    if isinstance(fields["conversations"], str):  # a spreadsheet's row
        fields |= {name: parse_cell(fields[name]) for name in {"conversations", "meta"} & {*fields}}
    turns = _parse_turns(fields["conversations"])
    reply: str = turns.pop()["content"] if turns[-1]["role"] == "assistant" else ""
    media = media_of(record, data)
    if not labelled:
        return chat_row(turns, media=media, where=record.where)
    if not reply.strip():
        raise ValueError("the conversation must end with gpt's answer")
    if media and isinstance(clip := media[0], VideoClip):
        media = (replace(clip, segments=_parse_segments(fields.get("meta"))),)
    match = block("answer", reply)
    answer = reply if match is None else match.group(1)
    columns: dict[str, Any] = {name: value for name, value in fields.items() if name not in COLUMNS}
    return chat_row(
        turns,
        reply if match else f"<answer>{reply}</answer>",
        columns=columns | {"answer": answer.strip()},
        media=media,
        family=media[0].key if media else digest(turns),
        task=record.task(data.task_column),
        where=record.where,
    )


def _parse_turns(conversations: Any) -> list[dict[str, str]]:
    """Convert a list of {"from": ..., "value": ...} turns into chat messages."""
    messages = []
    for turn in conversations if isinstance(conversations, list) and conversations else [None]:
        fields = {column_key(name): turn[name] for name in turn} if isinstance(turn, dict) else {}
        speaker, text = fields.get("from"), fields.get("value")
        if not isinstance(speaker, str) or not isinstance(text, str):
            raise ValueError('conversations must be a list of {"from": ..., "value": ...}')
        if column_key(speaker) not in _ROLES:
            raise ValueError(f"a turn is from {speaker!r}, not one of: {', '.join(_ROLES)}")
        messages.append({"role": _ROLES[column_key(speaker)], "content": text})
    return messages


def _parse_segments(meta: Any) -> Segments | None:
    """Return the clip's segments from a row's `meta`, or None unless it sets `dynamic_sample`."""
    if not isinstance(meta, dict) or not meta.get("dynamic_sample"):
        return None
    lengths = meta.get("frame_cnts")
    lengths = lengths if isinstance(lengths, list) and lengths else [0]
    fewest, most = meta.get("min_frames", 0), meta.get("max_frames", 0)
    if any(type(n) is not int or n < 1 for n in (fewest, most, *lengths)) or fewest > most:
        raise ValueError(
            "dynamic_sample needs frame_cnts, and min_frames up to max_frames, "
            "all as whole numbers above 0"
        )
    if most > MAX_CLIP_FRAMES:
        raise ValueError(f"max_frames is above the limit of {MAX_CLIP_FRAMES:,}")
    if (frames := sum(min(length, most) for length in lengths)) > MAX_FRAMES:
        raise ValueError(f"it asks for {frames} frames, and the limit is {MAX_FRAMES}")
    return Segments(tuple(lengths), fewest, most)
