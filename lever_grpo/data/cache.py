"""A store of computed results on disk, which several runs can use at once."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from lever_grpo.errors import UserError

FORMAT_VERSION = 1
_KEYS_PER_QUERY = 500


class DiskCache:
    """Bytes by key, in SQLite. The first value written for a key stays, so all runs agree on it."""

    def __init__(self, folder: str | Path, name: str) -> None:
        self.path = Path(folder).expanduser() / f"{name}.v{FORMAT_VERSION}.sqlite"

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        wanted, found = list(keys), dict[str, bytes]()
        with self._open() as database:
            for start in range(0, len(wanted), _KEYS_PER_QUERY):
                chunk = wanted[start : start + _KEYS_PER_QUERY]
                query = (
                    f"SELECT key, value FROM entries WHERE key IN ({','.join('?' * len(chunk))})"
                )
                found.update(database.execute(query, chunk))
        return found

    def put(self, entries: Mapping[str, bytes]) -> dict[str, bytes]:
        """Store the entries, and return what the cache now holds for their keys."""
        with self._open() as database:
            database.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?)", entries.items())
        return self.get(entries)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=600)) as database, database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)"
                )
                yield database
        except (OSError, sqlite3.Error) as error:
            raise UserError(
                f"Can't use the cache {self.path}: {error}. Choose another folder with cache_dir=, "
                "or delete the file if it is damaged."
            ) from None
