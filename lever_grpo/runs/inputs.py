"""Knowing the files and the code that a run's settings name by their content."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lever_grpo.config import objects
from lever_grpo.config.markers import FunctionName, LocalPath
from lever_grpo.config.paths import named_by, split_share
from lever_grpo.config.source_code import code_hash
from lever_grpo.core.seeds import digest
from lever_grpo.data.tables.folders import tables_by_split
from lever_grpo.errors import UserError
from lever_grpo.models.fingerprint import hash_file, hash_folder

Inputs = dict[str, list[str]]  # by dotted key: for each name in the setting, a hash or that name


def input_hashes(values: dict[str, Any]) -> Inputs:
    """Return each setting that names files or code, with hashes in the place of those names."""
    named = named_by(LocalPath, values) | named_by(FunctionName, values)
    # Media count toward the rows' fingerprint, and a branch has copied what it needs of its parent.
    keys = (key for key in named if key not in ("data.media_root", "branch_from"))
    return {key: [_content(key, name) for name in named[key]] for key in keys}


def _content(key: str, name: str) -> str:
    source, share = split_share(name.removeprefix("hf:"))
    path = Path(source)
    if path.is_absolute() and path.exists():
        if path.is_file() or key.startswith("data."):
            return digest(_hash_tables(path), share)[:12]
        return hash_folder(path / "export" if (path / "export").is_dir() else path)[:12]
    if ":" in name and not name.startswith(("hf:", objects.PREFIX)):
        with suppress(UserError):  # which loading the function reports
            return code_hash(name)
    return name


def _hash_tables(path: Path) -> object:
    """Hash a file, or the files in a folder that rows may be read from."""
    if path.is_file():
        return hash_file(path)
    tables = [table for split in tables_by_split(path).values() for table in split]
    return {x.name: _hash_tables(x) for x in (*tables, *path.glob("*.arrow"))}
