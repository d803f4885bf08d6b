"""Each limit refuses, with its message. Those of files are lowered, to keep the files small."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lever_grpo import UserError
from lever_grpo.data import pictures
from lever_grpo.data.tables import delimited, json_files, parquet_files, text_files
from lever_grpo.selector.data.tensors import read_matrix
from lever_grpo.tasks.negative_points import masks
from tests.support.loaders import load
from tests.support.vision import noise


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "' + "}" * 200, "line 2: a row has more than"),
        ("a.json", '[{"prompt": "a"}, {"prompt": "' + "a" * 200, "a row has more than"),
        ("a.json", json.dumps([{"prompt": "a"}] * 100), "one JSON document is 1,000 bytes"),
        ("a.csv", "prompt\n" + "a" * 101 + "\nb\n", "line 2: a row has more than"),
        ("a.csv", 'prompt\n"' + "a\n" * 100 + '"\n', "line 2: a field has more than"),
        ("a.parquet", [{"prompt": "a", "x": [0] * 200}], "from row 1: a row unpacks to more"),
        ("a.parquet", [{"prompt": "a"}] * 9 + [{"prompt": "a" * 2**20}], "row 10: a row unpacks"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_vast_row_is_refused(tmp_path, monkeypatch, name, content, expected):
    for module in (text_files, json_files, delimited, parquet_files):
        monkeypatch.setattr(module, "MAX_ROW", 100)
    monkeypatch.setattr(text_files, "_BLOCK", 16)
    monkeypatch.setattr(json_files, "MAX_DOCUMENT", 1000)
    monkeypatch.setattr(parquet_files, "MAX_PARQUET_ROW", 500_000)
    if isinstance(content, str):
        (tmp_path / name).write_text(content)
    else:
        pq.write_table(pa.Table.from_pylist(content), tmp_path / name)
    with pytest.raises(UserError, match=f"{name}.*{expected}"):
        load("custom", tmp_path / name, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_blocks_may_end_anywhere(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text_files, "_BLOCK", 3)
    (tmp_path / "a.txt").write_bytes(("é€\r\n" * 5).encode(encoding))
    named = encoding if encoding == "cp1252" else None  # too dense with symbols to be detected
    with text_files.open_text(tmp_path / "a.txt", named) as file:
        assert file.read() == "é€\n" * 5


def test_the_deepest_row_that_is_allowed_loads(tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"prompt": "a", "x": {"[" * 99}{"]" * 99}}}\n' * 2)
    assert len(load("custom", tmp_path / "a.jsonl", tmp_path)) == 2


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ([[0, 0, 999, 999] * 3000], "5,000,000 pixels along them"),
        ([[0, 0, 9, 0, 9, 9]] * 10_001, "10,000 polygons"),
        ({"size": [10**6, 10**6], "counts": [10**12]}, "the mask is 1000000 x 1000000"),
        ([["a" * 10**6] + ["b"] * 10**5], "no list of polygons"),
        ("words.npy", "holds no numbers"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_vast_mask_is_refused(tmp_path, mask, expected):
    np.save(tmp_path / "words.npy", np.array([["a"]]))
    with pytest.raises(ValueError, match=expected):
        masks.read(mask, (1000, 1000), tmp_path)


def test_a_vast_image_file_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_IMAGE_FILE", 10)
    with pytest.raises(ValueError, match="limit of 10 bytes"):
        pictures.picture_of(noise(0))


@pytest.mark.parametrize(
    "tensor", [torch.ones(1, 1).expand(10**6, 10**5), torch.eye(2).to_sparse()]
)
def test_embeddings_that_would_expand_are_refused(tmp_path, tensor):
    torch.save(tensor, tmp_path / "a.pt")
    with pytest.raises(UserError, match="sparse or expanded"):
        read_matrix(tmp_path / "a.pt")
