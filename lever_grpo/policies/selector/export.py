"""A trained selector's files: its weights, and the bank that it picks from."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from lever_grpo.data.files import read_jsonl, write_jsonl
from lever_grpo.data.pictures import Picture
from lever_grpo.data.rows import Row
from lever_grpo.errors import UserError
from lever_grpo.policies.protocol import Weights
from lever_grpo.policies.selector.bank import Bank

_BANK_TENSORS = ("features", "answer_codes", "answer_ids")


def write(folder: Path, weights: Weights, bank: Bank) -> None:
    save_file(weights, folder / "model.safetensors")
    tensors = {name: getattr(bank, name).contiguous() for name in _BANK_TENSORS}
    if bank.text_dim is not None:
        tensors["text_dim"] = torch.tensor(bank.text_dim)
    save_file(tensors, folder / "bank.safetensors")
    if bank.rows is not None:
        write_jsonl(folder / "bank.jsonl", (_line(row, folder) for row in bank.rows))


def _line(row: Row, folder: Path) -> dict[str, Any]:
    """Its image is copied, so that the export can be moved on its own."""
    line = {"input": row.input, "answers": row.answers, "task": row.task}
    for picture in (one for one in row.media if isinstance(one, Picture)):
        line["image"] = name = f"images/{picture.key}{picture.path.suffix}"
        if not (folder / name).exists():
            (folder / "images").mkdir(exist_ok=True)
            shutil.copyfile(picture.path, folder / name)
    return line


def _row(line: dict[str, Any], folder: Path) -> Row:
    media = (Picture(folder / line["image"], Path(line["image"]).stem),) if "image" in line else ()
    return Row(line["input"], tuple(line["answers"]), line["task"], media=media)


def read_weights(folder: Path) -> Weights:
    return _read(folder / "model.safetensors")


def read_bank(folder: Path, has_text: bool) -> Bank:
    lines = read_jsonl(folder / "bank.jsonl") if has_text else None
    rows = lines and [_row(line, folder) for line in lines]
    tensors = _read(folder / "bank.safetensors")
    text_dim = int(tensors.pop("text_dim")) if "text_dim" in tensors else None
    return Bank(**tensors, rows=rows, text_dim=text_dim)


def _read(path: Path) -> Weights:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: the file is missing or damaged ({error}).") from None
