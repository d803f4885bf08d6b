"""Reading an offline W&B run back. Its file is a LevelDB log of protobuf records."""

import json
import struct

_BLOCK, _HEADER = 32768, 7
_ENDS_A_RECORD = (1, 4)


def records(path):
    from wandb.proto.wandb_internal_pb2 import Record  # slow, and few tests need it

    data, position, pending = path.read_bytes(), _HEADER, b""
    while position + _HEADER <= len(data):
        if (left := -position % _BLOCK) and left < _HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += _HEADER + length
        pending += data[position - length : position]
        if kind in _ENDS_A_RECORD:
            yield Record.FromString(pending)
            pending = b""


def read_run(path):
    found = list(records(path))
    [run] = [one.run for one in found if one.HasField("run")][:1]
    summary = [item for one in found if one.HasField("summary") for item in one.summary.update]
    return {
        "id": run.run_id,
        "name": run.display_name,
        "group": run.run_group,
        "project": run.project,
        "config": _values(run.config.update),
        "history": [_values(one.history.item) for one in found if one.HasField("history")],
        "summary": _values(summary),
    }


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
