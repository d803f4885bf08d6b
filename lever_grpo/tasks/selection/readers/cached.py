"""A reader that is never asked the same thing twice."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from lever_grpo.core.seeds import digest
from lever_grpo.data.cache import DiskCache
from lever_grpo.runtime import console
from lever_grpo.tasks.selection.readers.protocol import Reader, Reading, Request


class CachedReader:
    def __init__(self, reader: Reader, cache_dir: str) -> None:
        self.reader = reader
        self.cache = DiskCache(cache_dir, "readings")

    def read(self, requests: Sequence[Request], title: str = "Reading") -> list[Reading | None]:
        """None where the reader failed. Each is stored as it comes, so stopping loses none."""
        identity = digest(self.reader.identity)
        keys = [digest(identity, r.prompt, r.answers, *(x.key for x in r.images)) for r in requests]
        found = self.cache.get(set(keys))
        missing = {key: one for key, one in zip(keys, requests, strict=True) if key not in found}
        order = list(missing)
        with console.progress(title, len(missing)) as advance:

            def keep(batch: dict[int, Reading]) -> None:
                entries = {order[i]: json.dumps(asdict(one)).encode() for i, one in batch.items()}
                found.update(self.cache.put(entries))
                advance(len(batch))

            if missing:
                self.reader.read(list(missing.values()), keep)
        return [Reading(**json.loads(found[key])) if key in found else None for key in keys]
