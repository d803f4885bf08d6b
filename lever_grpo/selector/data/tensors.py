"""Reading and writing a matrix of embeddings. Nothing in a user's file is run."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lever_grpo.data.files import atomic_write
from lever_grpo.errors import UserError

SUFFIXES = (".pt", ".pth", ".npy", ".safetensors")


def read_matrix(path: Path) -> Tensor:
    """Read a file's one dense, finite matrix as a float32 tensor [rows, dim]."""
    if not path.is_file():
        raise UserError(f"{path}: there is no such file.")
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: embeddings must be in one of: {', '.join(SUFFIXES)}.")
    try:
        value = _load(path)
    except MemoryError:
        raise UserError(f"{path}: there is not enough memory to read it.") from None
    except Exception:  # each of the three libraries has its own errors for a damaged file
        raise UserError(
            f"{path}: the file is empty, cut off, or holds Python objects, which are never loaded."
        ) from None
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
    value = value.tensor if isinstance(value, _PickledArray) else value
    if not isinstance(value, Tensor) or value.ndim != 2 or not value.numel():
        actual = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise UserError(f"{path}: expected one [N, d] tensor, found {actual}.")
    if value.layout != torch.strided or value.nbytes > value.untyped_storage().nbytes():
        raise UserError(f"{path}: the tensor is sparse or expanded. Save a dense one.")
    if value.is_meta or value.is_quantized or value.is_complex():
        raise UserError(f"{path}: the tensor holds no plain numbers.")
    matrix = value.detach().float()
    if bad_rows := (~matrix.isfinite().all(1)).nonzero().flatten().tolist():
        raise UserError(f"{path}, row {bad_rows[0]}: the embedding holds NaN or infinity.")
    return matrix


def write_matrix(path: Path, matrix: Tensor) -> None:
    """Write embeddings [rows, dim] to a safetensors file, atomically."""
    with atomic_write(path) as draft:
        save_file({"embeddings": matrix.contiguous()}, draft)


def _load(path: Path) -> Any:
    """Load a file with the library that its suffix calls for, without unpickling any object."""
    if path.suffix.lower() == ".npy":
        return _as_tensor(np.load(path, allow_pickle=False))
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    with torch.serialization.safe_globals(_NUMPY_STAND_INS):
        return torch.load(path, map_location="cpu", weights_only=True)


def _as_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


class _PickledDtype:
    """A stand-in for a pickled `numpy.dtype`, which keeps only its code and its byte order."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code


class _PickledArray:
    """A stand-in for a pickled NumPy array, which takes its bytes as plain numbers.

    NumPy's own unpickling trusts the file, which could pass off those bytes as pointers.
    """

    def __init__(self, *arguments: object) -> None:
        self.tensor: Tensor | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        array = np.frombuffer(content, dtype.code).reshape(shape, order="F" if is_fortran else "C")
        self.tensor = _as_tensor(array.copy())


_NUMPY_STAND_INS: list[Any] = [
    (_PickledDtype, "numpy.dtype"),
    (_PickledArray, "numpy.ndarray"),
    (_PickledArray, "numpy.core.multiarray._reconstruct"),  # as NumPy 1 writes it
    (_PickledArray, "numpy._core.multiarray._reconstruct"),
]
