"""The folders from which a server reads a run's weights: one for each version that is in use."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lever_grpo.data.files import remove

_PREFIX = "lever-grpo-"


@contextmanager
def run_folder(root: Path) -> Iterator[Path]:
    """Yield a new folder in `root` that lasts for the block, and delete those of killed runs.

    Its name is unique, so it also keeps apart the adapters of runs that share a server.
    """
    root.mkdir(parents=True, exist_ok=True)
    for abandoned in root.glob(f"{_PREFIX}*/"):
        with suppress(Timeout, PermissionError), _owned(abandoned):
            pass
    with _owned(folder := root / f"{_PREFIX}{uuid.uuid4().hex[:12]}"):
        folder.mkdir()
        yield folder


@contextmanager
def _owned(folder: Path) -> Iterator[None]:
    """Lock a folder for the block and then delete it, or raise `Timeout` if a run has the lock."""
    with FileLock(lock := folder.with_suffix(".lock"), timeout=0):
        try:
            yield
        finally:
            remove(folder)
            remove(lock)


def label_of(version_folder: Path) -> str:
    """Return the name by which the server knows the weights in this folder."""
    return f"{version_folder.parent.name}-{version_folder.name}"


def is_abandoned(adapter_folder: Path, root: Path) -> bool:
    """Say whether an adapter was written by a run in `root` that has since lost its folder."""
    run = adapter_folder.parent
    return run.parent == root and run.name.startswith(_PREFIX) and not run.exists()
