"""Knowing a model by what its files hold, wherever they lie."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from lever_grpo.core.seeds import digest

WEIGHTS = "weights"
_WEIGHT_FILES = (  # in the order of preference of peft and transformers
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("model.safetensors", "pytorch_model.bin"),
)
_OTHER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_BLOCK_BYTES, _BLOCKS_PER_TENSOR, _BLOCKS_PER_FILE = 4096, 8, 2048


def fingerprint(name: str) -> dict[str, str]:
    """Return a quick hash of a sample of a model's `WEIGHTS`, and one of each other main file.

    `name` is a folder or a Hub name. Nothing is downloaded, and what is not on disk is left out.
    """
    if (folder := _local_folder(name)) is None:
        return {}
    tensors: dict[str, str] = {}
    for path in _weight_files(folder):
        tensors |= _hash_tensors(path)
    hashes = {WEIGHTS: digest(tensors)[:16]} if tensors else {}
    return hashes | {
        file: hash_file(folder / file) for file in _OTHER_FILES if (folder / file).is_file()
    }


def hash_file(path: Path) -> str:
    """Return a hash of all of a file's bytes."""
    status = path.stat()
    return _hash_once(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=4096)
def _hash_once(path: Path, *stamp: int) -> str:
    """Hash a file once for all the jobs of a sweep. `stamp` keeps the cache from going stale."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def hash_folder(folder: Path) -> str:
    """Return a hash of all of a model's weights, settings and vocabularies."""
    texts = (x for x in folder.iterdir() if x.suffix in (".json", ".txt", ".jinja", ".model"))
    paths = sorted([*_weight_files(folder), *texts])
    with ThreadPoolExecutor() as pool:
        return digest([path.name for path in paths], [*pool.map(hash_file, paths)])


def _local_folder(name: str) -> Path | None:
    """Return the folder that a model loads from, which for a Hub name is in the Hub's cache."""
    if Path(name).is_dir():
        return Path(name)
    from transformers.utils import cached_file  # slow to import

    try:
        return Path(str(cached_file(name, "config.json", local_files_only=True))).parent
    except (OSError, ValueError):
        return None


def _weight_files(folder: Path) -> list[Path]:
    """Return the file or the shards that the weights load from, or none if any is missing."""
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = {
                folder / file for file in json.loads(index.read_text())["weight_map"].values()
            }
            return sorted(shards) if all(map(Path.is_file, shards)) else []
    return []


def _hash_tensors(path: Path) -> dict[str, str]:
    """Hash a sample of each tensor by name, so that the division into shards does not matter.

    A file with no table of its tensors, such as a pickled one, is sampled as one.
    """
    with path.open("rb") as file:
        size, table_size = path.stat().st_size, int.from_bytes(file.read(8), "little")
        if path.suffix != ".safetensors" or not 0 < table_size < size:
            return {path.name: _hash_sample(file, 0, size, _BLOCKS_PER_FILE)}
        table = json.loads(file.read(table_size))
        table.pop("__metadata__", None)
        data_start, hashes = file.tell(), {}
        for name, tensor in table.items():
            start, end = (data_start + offset for offset in tensor["data_offsets"])
            hashes[name] = _hash_sample(file, start, end - start, _BLOCKS_PER_TENSOR)
        return hashes


def _hash_sample(file: BinaryIO, start: int, size: int, blocks: int) -> str:
    """Hash a span's size, and evenly spaced blocks of it from its first byte to its last."""
    sample, length = hashlib.sha256(str(size).encode()), min(size, _BLOCK_BYTES)
    for block in range(blocks):
        file.seek(start + block * (size - length) // (blocks - 1))
        sample.update(file.read(length))
    return sample.hexdigest()
