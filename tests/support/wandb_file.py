"""Reading an offline W&B run back. Its file is a LevelDB log of protobuf records."""

import json
import struct

_BLOCK_BYTES, _HEADER_BYTES = 32768, 7
_ENDS_A_RECORD = (1, 4)  # LevelDB's chunk types FULL and LAST


def _read_records(path):
    """Yield the protobuf records of a .wandb file."""
    from wandb.proto.wandb_internal_pb2 import Record  # slow to import, and seldom needed

    data, position, pending = path.read_bytes(), _HEADER_BYTES, b""
    while position + _HEADER_BYTES <= len(data):
        if (left := -position % _BLOCK_BYTES) and left < _HEADER_BYTES:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += _HEADER_BYTES + length
        pending += data[position - length : position]
        if kind in _ENDS_A_RECORD:
            yield Record.FromString(pending)
            pending = b""


def read_run(path):
    """Read a .wandb file as a dict of its run's names, config, history and summary."""
    records = list(_read_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    history = [record.history for record in records if record.HasField("history")]
    summary = [item for record in records for item in record.summary.update]
    return {
        "id": run.run_id,
        "resumes": run.resume,
        "name": run.display_name,
        "group": run.run_group,
        "tags": list(run.tags),
        "project": run.project,
        "config": _as_dict(run.config.update),
        "history": [_as_dict(step.item) for step in history],
        "summary": _as_dict(summary),
    }


def _as_dict(items):
    """Return W&B's key-value items as a dict, with nested keys joined by dots."""
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
