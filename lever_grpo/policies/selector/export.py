"""A trained selector's files: its weights, and the bank that it picks from."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from lever_grpo.data.files import read_jsonl, write_jsonl
from lever_grpo.data.labelled import Row
from lever_grpo.errors import UserError
from lever_grpo.policies.protocol import Weights
from lever_grpo.policies.selector.bank import Bank

_BANK_TENSORS = ("features", "answer_codes", "answer_ids")


def write(folder: Path, weights: Weights, bank: Bank) -> None:
    save_file(weights, folder / "model.safetensors")
    tensors = {name: getattr(bank, name).contiguous() for name in _BANK_TENSORS}
    save_file(tensors, folder / "bank.safetensors")
    if bank.rows is not None:
        rows = ({"input": row.input, "answers": row.answers, "task": row.task} for row in bank.rows)
        write_jsonl(folder / "bank.jsonl", rows)


def read_weights(folder: Path) -> Weights:
    return _read(folder / "model.safetensors")


def read_bank(folder: Path, has_text: bool) -> Bank:
    lines = read_jsonl(folder / "bank.jsonl") if has_text else None
    rows = lines and [Row(line["input"], tuple(line["answers"]), line["task"]) for line in lines]
    return Bank(**_read(folder / "bank.safetensors"), rows=rows)


def _read(path: Path) -> Weights:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: the file is missing or damaged ({error}).") from None
