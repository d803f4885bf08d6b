"""Writing and reading a trained selector's files: its weights, and the bank that it picks from."""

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
from lever_grpo.selector.bank import Bank

_BANK_TENSORS = ("features", "answer_codes", "answer_ids")


def write(folder: Path, weights: Weights, bank: Bank) -> None:
    """Write the selector's weights and its bank (tensors, rows and images) into `folder`."""
    save_file(weights, folder / "model.safetensors")
    tensors = {name: getattr(bank, name).contiguous() for name in _BANK_TENSORS}
    if bank.text_dim is not None:
        tensors["text_dim"] = torch.tensor(bank.text_dim)
    save_file(tensors, folder / "bank.safetensors")
    if bank.rows is not None:
        write_jsonl(folder / "bank.jsonl", (_export_row(row, folder) for row in bank.rows))


def _export_row(row: Row, folder: Path) -> dict[str, Any]:
    """Return a row's line of bank.jsonl, and copy its image into `folder`.

    The copy lets the export be moved on its own.
    """
    line = {"input": row.input, "answers": row.answers, "task": row.task}
    for picture in (medium for medium in row.media if isinstance(medium, Picture)):
        line["image"] = name = f"images/{picture.key}{picture.path.suffix}"
        if not (folder / name).exists():
            (folder / "images").mkdir(exist_ok=True)
            shutil.copyfile(picture.path, folder / name)
    return line


def _import_row(line: dict[str, Any], folder: Path) -> Row:
    """Return the row that a line of bank.jsonl in `folder` describes."""
    media = (Picture(folder / line["image"], Path(line["image"]).stem),) if "image" in line else ()
    return Row(line["input"], tuple(line["answers"]), line["task"], media=media)


def read_weights(folder: Path) -> Weights:
    """Read the network's weights from an export folder."""
    return _read_tensors(folder / "model.safetensors")


def read_bank(folder: Path, has_text: bool) -> Bank:
    """Read the bank from an export folder, with its rows only if `has_text`."""
    lines = read_jsonl(folder / "bank.jsonl") if has_text else None
    rows = lines and [_import_row(line, folder) for line in lines]
    tensors = _read_tensors(folder / "bank.safetensors")
    text_dim = int(tensors.pop("text_dim")) if "text_dim" in tensors else None
    return Bank(**tensors, rows=rows, text_dim=text_dim)


def _read_tensors(path: Path) -> Weights:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: the file is missing or damaged ({error}).") from None
