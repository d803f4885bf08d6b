from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lever_grpo import UserError
from lever_grpo.data.cache import DiskCache
from lever_grpo.data.files import atomic_write
from lever_grpo.selector.data.tensors import read_matrix


def test_concurrent_writers_lose_nothing_and_agree(tmp_path):
    def write(writer):
        cache = DiskCache(tmp_path, "test")
        puts = ({f"shared {i}": bytes([writer]), f"{writer} {i}": b"x"} for i in range(20))
        return [cache.put(entries)[f"shared {i}"] for i, entries in enumerate(puts)]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(write, range(4))
    assert others == [first] * 3
    assert (
        len(DiskCache(tmp_path, "test").get(f"{w} {i}" for w in range(4) for i in range(600))) == 80
    )


def test_a_damaged_cache_says_what_to_do(tmp_path):
    cache = DiskCache(tmp_path, "test")
    cache.path.write_bytes(b"rubbish" * 100)
    with pytest.raises(UserError, match="delete the file"):
        cache.get(["a"])


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    def write_half():
        with atomic_write(tmp_path / "a") as draft:
            draft.write_text("ne")
            raise OSError("disk full")

    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_embeddings_in_each_format(tmp_path):
    matrix = torch.arange(6.0).view(3, 2)
    torch.save(matrix.half(), tmp_path / "e.pt")
    np.save(tmp_path / "e.npy", matrix.double().numpy())
    save_file({"any name": matrix}, tmp_path / "e.safetensors")
    assert [read_matrix(path).tolist() for path in tmp_path.iterdir()] == [matrix.tolist()] * 3


@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), (">f8", "F"), ("<f2", "C")])
def test_a_numpy_array_that_torch_saved(tmp_path, dtype, order):
    torch.save(np.array([[0, 1, 2], [3, 4, 5]], dtype, order=order), tmp_path / "e.pth")
    assert read_matrix(tmp_path / "e.pth").tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([[1.0, None]]), "never loaded"),
        (torch.zeros(3), r"expected one \[N, d\] tensor, found \[3\]"),
        (torch.tensor([[0.0], [torch.nan]]), "row 1: the embedding holds NaN"),
        (Path("an object"), "never loaded"),
    ],
)
def test_bad_embeddings(tmp_path, value, expected):
    torch.save(value, tmp_path / "e.pt")
    with pytest.raises(UserError, match=f"e.pt.*{expected}"):
        read_matrix(tmp_path / "e.pt")
